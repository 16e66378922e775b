//! `fleetd call`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use fleetd_daemon::api::{CallEvent, CallRequest, Outcome};
use fleetd_daemon::jobs::Work;
use fleetd_shared::diagnostic::Source;
use fleetd_shared::names::NodeId;
use fleetd_shared::signatures::FunctionSignature;
use fleetd_shared::state::Call;
use fleetd_shared::units::parse_duration;
use fleetd_shared::yaml::{self, Kind};
use serde_json::Value;

use super::{apply, local};
use crate::Context;
use crate::directory::{self, FleetDirectory};
use crate::exit::{self, bad_input};
use crate::output::{self, Format, outcome};

#[derive(clap::Args)]
#[command(
    override_usage = "fleetd call [OPTIONS] TARGET FUNCTION [ARG]...\n       fleetd call --local [OPTIONS] FUNCTION [ARG]..."
)]
pub struct Args {
    /// The target (a glob, or a compound target like 'T@web and not db-*'), the function, and its arguments, such as test=True
    #[arg(required = true, value_name = "WORD")]
    pub words: Vec<String>,
    /// Give up on a machine after this long
    #[arg(short, long, value_parser = parse_duration, conflicts_with = "enabled")]
    timeout: Option<Duration>,
    /// Run states from another fleet's directory, or from a checkout that is behind
    #[arg(long, conflicts_with = "enabled")]
    force: bool,
    #[command(flatten)]
    pub local: local::Flags,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let [target, function, arguments @ ..] = &args.words[..] else {
        return Err(bad_input("give a target and a function, as in: fleetd call '*' test.ping"));
    };
    let call = parse(function, arguments).map_err(|error| match function.contains('.') {
        false => bad_input(format!("{error}\nIf the shell expanded a * in the target, put it in quotes.")),
        true => error,
    })?;
    let work = Work::parse(call.clone()).map_err(bad_input)?;
    let client = context.client()?;
    let root = if work.needs_fleet_directory() { directory::find(context.directory.as_deref())? } else { None };
    if let (Some(root), Work::Run(_)) = (&root, work) {
        apply::commit_of(&client, root, args.force).await?;
    }
    let snapshot = match root {
        Some(root) => Some(client.upload(&FleetDirectory::read(&root)?).await?),
        None => None,
    };

    let request = CallRequest {
        target: target.clone(),
        call,
        snapshot,
        force: args.force,
        timeout_ms: args.timeout.map(|timeout| timeout.as_millis() as u64),
    };
    let mut results = Results::new(context.out);
    let mut awaited = Vec::new();
    let streamed = client.post_for_lines("/v1/call", &request, |event| match event {
        CallEvent::Started { targets, working_copy_differs } => {
            awaited = targets;
            if working_copy_differs {
                output::progress("note: this uses the working copy, which differs from the published revision");
            }
        }
        CallEvent::Returned { id, outcome } => results.add(id, outcome),
    });
    let reason = match streamed.await {
        Err(error) if awaited.is_empty() => return Err(error),
        ended => ended.err().map_or("the server stopped answering".into(), |error| error.to_string()),
    };
    for id in awaited {
        if !results.has(&id) {
            results.add(id, Outcome::NoAnswer(reason.clone()));
        }
    }
    results.finish()
}

/// `key=value` names an argument, unless it stands where the command itself is expected, as in `cmd.run 'A=1 env'`.
pub(super) fn parse(function: &str, arguments: &[String]) -> Result<Call> {
    let signature = FunctionSignature::find(function).map_err(bad_input)?;
    let mut call = Call::new(function);
    for argument in arguments {
        let is_name = |key: &str| {
            let is_word = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            signature.parameters.contains(&key)
                || (is_word && (call.args.len() >= signature.required || signature.parameters.contains(&"**")))
        };
        match argument.split_once('=').filter(|(key, _)| is_name(key)) {
            Some((key, value)) => {
                drop(call.kwargs.insert(key.into(), if key == "cmd" { value.into() } else { typed(value) }))
            }
            None if call.args.len() < signature.required => call.args.push(argument.as_str().into()),
            None => call.args.push(typed(argument)),
        }
    }
    Ok(call)
}

/// As in Salt, a number, a boolean or YAML in brackets is that, and anything else is text.
fn typed(text: &str) -> Value {
    match yaml::parse(&Source::new("", text)) {
        Ok(node)
            if text.starts_with(['[', '{'])
                || matches!(&node.kind, Kind::Plain(plain) if plain == text && !text.is_empty()) =>
        {
            node.to_json()
        }
        _ => text.into(),
    }
}

/// Text is printed as each machine answers. JSON is one document, at the end.
pub(super) struct Results {
    format: Format,
    by_id: BTreeMap<NodeId, Value>,
    succeeded: bool,
}

impl Results {
    pub fn new(format: Format) -> Self {
        Self { format, by_id: BTreeMap::new(), succeeded: true }
    }

    fn has(&self, id: &NodeId) -> bool {
        self.by_id.contains_key(id)
    }

    pub fn add(&mut self, id: NodeId, outcome: Outcome) {
        self.succeeded &= outcome.succeeded();
        let value = match self.format {
            Format::Json => outcome::salt_json(outcome),
            Format::Text => {
                output::data(&outcome::text(&id, &outcome));
                Value::Null
            }
        };
        self.by_id.insert(id, value);
    }

    pub fn finish(self) -> Result<()> {
        self.format.print(&self.by_id, |_| String::new());
        exit::unless(self.succeeded)
    }
}
