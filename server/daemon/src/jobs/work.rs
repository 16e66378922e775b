//! What a `fleetd call` asks for. Its arguments are typed here, once, and travel and are stored in that form.

use std::time::Duration;

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::signatures::FunctionSignature;
use fleetd_shared::state::{Call, scalar_text};
use fleetd_shared::units::{parse_duration, show_duration};
use fleetd_shared::{JsonMap, limits};
use fleetd_sls::{Answers, Compiler, Data, Selection, Stop, Subject};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Work {
    /// An execution function, which the agent runs as it is.
    Host(Call),
    Ping,
    /// The agent answers before the machine goes down.
    Reboot(Call),
    /// It waits for the run in progress, and no run starts meanwhile.
    Patch(Call),
    Show(Query, Option<JsonMap>),
    Run(Run),
    ReadMine(Call),
    UpdateMine,
    RotateKey,
    UpgradeAgent {
        patience: Duration,
    },
}

/// A state run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    pub selection: Selection,
    pub test: bool,
    /// Laid over the machine's pillar for this run.
    pub pillar: Option<JsonMap>,
}

impl Run {
    pub fn highstate(test: bool) -> Self {
        Self { selection: Selection::Highstate, test, pillar: None }
    }

    /// Whether these are all of the machine's states, as its revision has them.
    pub fn is_full(&self) -> bool {
        matches!(self.selection, Selection::Highstate) && self.pillar.is_none()
    }
}

/// What the compiler can say about a machine without changing it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Query {
    Data(DataSource, Part),
    Top,
    States,
    HighData(Selection),
    LowStates(Selection),
    Templates(Selection),
    /// An SLS or a path on the machine, or else all its SLS files.
    Preview(Option<String>),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum DataSource {
    Grains,
    Pillar,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Part {
    Whole,
    Names,
    One { key: String, default: Value },
    Several(Vec<String>),
}

impl Query {
    pub fn answer(&self, compiler: &Compiler, subject: &Subject, answers: &Answers) -> Result<Value, Stop> {
        Ok(match self {
            Self::Data(DataSource::Grains, part) => part.of(&Data::from(&subject.grains)),
            Self::Data(DataSource::Pillar, part) => part.of(&compiler.pillar(subject).map_err(Stop::Failed)?),
            Self::Top => Some(compiler.top(subject, answers)?)
                .filter(|names| !names.is_empty())
                .map_or(json!({}), |names| json!({"base": names})),
            Self::States => compiler.compile(subject, &Selection::Highstate, answers)?.sls_names().into(),
            Self::HighData(selection) => compiler.high_data(subject, selection, answers)?,
            Self::LowStates(selection) => compiler.low_states(subject, selection, answers)?,
            Self::Templates(selection) => compiler.templates(subject, selection, answers)?,
            Self::Preview(name) => json!(compiler.preview(subject, name.as_deref(), answers)?),
        })
    }
}

impl Part {
    fn of(&self, data: &Data) -> Value {
        match self {
            Self::Whole => data.to_json(),
            Self::Names => data.to_json().as_object().into_iter().flat_map(|map| map.keys().cloned()).collect(),
            Self::One { key, default } => data.lookup(key).map_or_else(|| default.clone(), Data::to_json),
            Self::Several(keys) => {
                keys.iter().map(|key| (key, data.lookup(key).map_or("".into(), Data::to_json))).collect()
            }
        }
    }
}

impl Work {
    pub fn parse(call: Call) -> Result<Self, Problem> {
        let mut arguments = FunctionSignature::find(&call.function)?.bind(&call)?;
        if FunctionSignature::find_on_host(&call.function).is_some() {
            return Ok(match call.function.as_str() {
                "test.ping" => Self::Ping,
                "system.reboot" => Self::Reboot(call),
                "pkg.patch" => Self::Patch(call),
                _ => Self::Host(call),
            });
        }
        let mut take = |name: &str| arguments.shift_remove(name).filter(|value| !value.is_null());
        let test = take("test").map_or(Some(false), |test| test.as_bool()).ok_or("`test` must be True or False")?;
        let pillar = match take("pillar") {
            Some(Value::Object(pillar)) => Some(pillar),
            Some(_) => return Err(Problem::new("`pillar` must be a mapping").next("write it like pillar='{port: 80}'")),
            None => None,
        };
        if take("saltenv").is_some_and(|environment| environment != "base") {
            return Err(Problem::new("only the environment `base` exists")
                .next("run this in the checkout that has the other tree"));
        }
        let mut texts = |name: &str| {
            take(name).map(|value| match value {
                Value::Array(items) => items.iter().filter_map(scalar_text).collect::<Vec<_>>(),
                other => scalar_text(&other).into_iter().collect(),
            })
        };
        let files = texts("mods")
            .map(|mods| mods.iter().flat_map(|text| text.split(',')).map(|name| name.trim().into()).collect());
        let selection = files.clone().map_or(Selection::Highstate, Selection::Named);
        let [key, keys, id, function] = ["key", "keys", "id_", "fun"].map(|name| texts(name).unwrap_or_default());
        let patience = texts("patience");
        let previewed = if call.function == "state.render" { texts("name") } else { None };
        let run = |selection| Ok(Self::Run(Run { selection, test, pillar: pillar.clone() }));
        let source = if call.function.starts_with("grains.") { DataSource::Grains } else { DataSource::Pillar };
        let query = match call.function.as_str() {
            "agent.rotate_key" => return Ok(Self::RotateKey),
            "agent.upgrade" => return Self::upgrade(patience.map(|words| words.concat())),
            "mine.get" => return Ok(Self::ReadMine(call)),
            "mine.update" => return Ok(Self::UpdateMine),
            "state.apply" | "state.highstate" | "state.sls" => return run(selection),
            "state.sls_id" => return run(Selection::Id(id.concat(), files.unwrap_or_default())),
            "state.single" => return run(Selection::Single(function.concat(), arguments)),
            "grains.items" | "pillar.items" => Query::Data(source, Part::Whole),
            "grains.ls" | "pillar.ls" => Query::Data(source, Part::Names),
            "grains.item" | "pillar.item" => Query::Data(source, Part::Several(keys)),
            "grains.get" | "pillar.get" => Query::Data(
                source,
                Part::One { key: key.concat(), default: arguments.get("default").cloned().unwrap_or("".into()) },
            ),
            "state.render" => Query::Preview(previewed.map(|name| name.concat())),
            "state.show_top" => Query::Top,
            "state.show_states" => Query::States,
            "state.show_highstate" | "state.show_sls" => Query::HighData(selection),
            "state.show_templates" => Query::Templates(selection),
            _ => Query::LowStates(selection),
        };
        Ok(Self::Show(query, pillar))
    }

    fn upgrade(patience: Option<String>) -> Result<Self, Problem> {
        match patience.map_or(Ok(limits::UPGRADE_PATIENCE), |text| parse_duration(&text))? {
            patience if (Duration::from_secs(1)..=limits::RUN_TIME).contains(&patience) => {
                Ok(Self::UpgradeAgent { patience })
            }
            _ => Err(format!("the patience must be from 1s to {}", show_duration(limits::RUN_TIME)).into()),
        }
    }

    /// Keeps a command's own default limit from ending it before the job's time is up.
    pub fn allow(&mut self, time: Duration) {
        let Self::Host(call) = self else { return };
        let place = FunctionSignature::find_on_host(&call.function)
            .and_then(|found| found.parameters.iter().position(|name| *name == "timeout"));
        if place.is_some_and(|place| place >= call.args.len()) && time > limits::COMMAND_TIME {
            call.kwargs.entry("timeout").or_insert((time.as_secs() + 1).into());
        }
    }

    /// Whether it may change a machine, and so is recorded and runs at most once.
    pub fn is_job(&self) -> bool {
        matches!(self, Self::Run(_) | Self::Host(_) | Self::Reboot(_) | Self::Patch(_) | Self::UpgradeAgent { .. })
    }

    pub(super) fn may_change_grains(&self) -> bool {
        matches!(self, Self::Host(call) if call.function.starts_with("grains.") || call.function.starts_with("saltutil."))
    }

    /// How long the machine may be away as a part of the work itself.
    pub fn time_without_link(&self) -> Duration {
        if let Self::UpgradeAgent { patience } = self { *patience } else { Duration::ZERO }
    }

    pub fn needs_fleet_directory(&self) -> bool {
        matches!(self, Self::Show(..) | Self::Run(_))
    }
}
