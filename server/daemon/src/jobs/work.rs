//! What a `fleetd call` asks for.

use fleetd_shared::signatures::FunctionSignature;
use fleetd_shared::state::{Call, Returned, scalar_text};
use fleetd_sls::Selection;
use serde_json::Value;

use crate::api::Outcome;

#[derive(Debug, Clone)]
pub enum Work {
    /// An execution function, which the agent runs as it is.
    Host(Call),
    Grains,
    ShowStates,
    Run {
        selection: Selection,
        test: bool,
    },
}

impl Work {
    pub fn parse(call: Call) -> Result<Self, String> {
        let arguments = FunctionSignature::find(&call.function)?.bind(&call)?;
        let test = match arguments.get("test") {
            None | Some(Value::Null) => false,
            Some(test) => test.as_bool().ok_or("`test` must be True or False")?,
        };
        let names: Vec<String> = match arguments.get("mods") {
            Some(Value::Array(names)) => names.iter().filter_map(scalar_text).collect(),
            names => names
                .and_then(scalar_text)
                .iter()
                .flat_map(|names| names.split(','))
                .map(|name| name.trim().into())
                .collect(),
        };
        Ok(match call.function.as_str() {
            "grains.items" => Self::Grains,
            "state.show_states" => Self::ShowStates,
            "state.apply" if arguments.contains_key("mods") => Self::Run { selection: Selection::Named(names), test },
            "state.apply" | "state.highstate" => Self::Run { selection: Selection::Highstate, test },
            _ => Self::Host(call),
        })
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
