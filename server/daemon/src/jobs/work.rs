//! What a `fleetd call` asks for.

use fleetd_shared::signatures::FunctionSignature;
use fleetd_shared::state::{Call, Returned, scalar_text};
use fleetd_shared::yaml::Node;
use fleetd_sls::{Answers, Compiler, Data, Selection, Stop, Subject};
use serde_json::{Value, json};

use crate::api::Outcome;

#[derive(Debug, Clone)]
pub enum Work {
    /// An execution function, which the agent runs as it is.
    Host(Call),
    Show(Query, Option<Node>),
    Run(Run),
}

#[derive(Debug, Clone)]
pub struct Run {
    pub selection: Selection,
    pub test: bool,
    /// Laid over the machine's pillar for this run.
    pub pillar: Option<Node>,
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
#[derive(Debug, Clone)]
pub enum Query {
    Grains,
    Pillar,
    PillarKey { key: String, default: Value },
    Top,
    States,
    LowStates(Selection),
}

impl Query {
    pub fn answer(&self, compiler: &Compiler, subject: &Subject, answers: &Answers) -> Result<Value, Stop> {
        let pillar = || compiler.pillar(subject).map_err(Stop::Failed);
        Ok(match self {
            Self::Grains => subject.grains.clone().into(),
            Self::Pillar => pillar()?.to_json(),
            Self::PillarKey { key, default } => pillar()?.lookup(key).map_or_else(|| default.clone(), Data::to_json),
            Self::Top => Some(compiler.top(subject, answers)?)
                .filter(|names| !names.is_empty())
                .map_or(json!({}), |names| json!({"base": names})),
            Self::States => compiler.compile(subject, &Selection::Highstate, answers)?.sls_names().into(),
            Self::LowStates(selection) => compiler.low_states(subject, selection, answers)?,
        })
    }
}

impl Work {
    pub fn parse(call: Call) -> Result<Self, String> {
        let arguments = FunctionSignature::find(&call.function)?.bind(&call)?;
        let given = |name: &str| arguments.get(name).filter(|value| !value.is_null());
        let test = given("test").map_or(Some(false), Value::as_bool).ok_or("`test` must be True or False")?;
        if given("pillar").is_some_and(|pillar| !pillar.is_object()) {
            return Err("`pillar` must be a mapping, like pillar='{port: 80}'".into());
        }
        let pillar = given("pillar").map(Node::from_json);
        let selection = match arguments.get("mods") {
            None => Selection::Highstate,
            Some(Value::Array(names)) => Selection::Named(names.iter().filter_map(scalar_text).collect()),
            Some(names) => Selection::Named(
                scalar_text(names).unwrap_or_default().split(',').map(|name| name.trim().into()).collect(),
            ),
        };
        let query = match call.function.as_str() {
            "state.apply" | "state.highstate" | "state.sls" => return Ok(Self::Run(Run { selection, test, pillar })),
            "grains.items" => Query::Grains,
            "pillar.items" => Query::Pillar,
            "pillar.get" => Query::PillarKey {
                key: given("key").and_then(scalar_text).unwrap_or_default(),
                default: arguments.get("default").cloned().unwrap_or("".into()),
            },
            "state.show_top" => Query::Top,
            "state.show_states" => Query::States,
            "state.show_lowstate" | "state.show_low_sls" => Query::LowStates(selection),
            _ => return Ok(Self::Host(call)),
        };
        Ok(Self::Show(query, pillar))
    }

    pub fn needs_fleet_directory(&self) -> bool {
        !matches!(self, Self::Host(_))
    }
}

impl From<Returned> for Outcome {
    fn from(returned: Returned) -> Self {
        match returned {
            Returned::Value(value) => Self::Value { value, success: true },
            Returned::Unsuccessful(value) => Self::Value { value, success: false },
            Returned::Error(error) => Self::Error(error),
        }
    }
}
