//! Compiled states and function calls, and what they return.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::JsonMap;
use crate::digest::Content;

/// States in running order.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StateRun {
    pub states: Vec<State>,
    /// A dry run.
    pub test: bool,
    /// Whether these are all of the machine's states, so that a service missing from them leaves the catalog.
    pub full: bool,
}

/// One call of a state function.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct State {
    pub id: String,
    pub sls: String,
    /// Like `file.managed`.
    pub function: String,
    pub name: String,
    pub arguments: JsonMap,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requisites: Vec<Requisite>,
    /// The file that a `salt://` source stands for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Supply>,
    /// A fault found while compiling. It fails this state alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Supply {
    Ready(Content),
    /// A template that asks about the host, and so must see what earlier states did.
    Deferred,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Requisite {
    pub kind: RequisiteKind,
    /// The index of an earlier state.
    pub state: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequisiteKind {
    Require,
    Watch,
    Onchanges,
    Onfail,
}

impl RequisiteKind {
    pub fn parse(argument: &str) -> Option<Self> {
        let kinds = [
            ("require", Self::Require),
            ("watch", Self::Watch),
            ("onchanges", Self::Onchanges),
            ("onfail", Self::Onfail),
        ];
        kinds.into_iter().find(|(name, _)| *name == argument).map(|(_, kind)| kind)
    }
}

/// What one state did, in Salt's JSON shape, with its function added.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StateResult {
    pub name: String,
    /// `None` in a dry run that would change something.
    pub result: Option<bool>,
    pub comment: String,
    pub changes: JsonMap,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    #[serde(rename = "__id__")]
    pub id: String,
    #[serde(rename = "__sls__")]
    pub sls: String,
    #[serde(rename = "__function__")]
    pub function: String,
    #[serde(rename = "__run_num__")]
    pub number: usize,
    /// The time of day.
    pub start_time: String,
    /// In milliseconds.
    pub duration: f64,
}

impl StateResult {
    pub fn failed(&self) -> bool {
        self.result == Some(false)
    }

    pub fn changed(&self) -> bool {
        !self.changes.is_empty() || self.result.is_none()
    }

    /// The key under which Salt lists this result.
    pub fn key(&self) -> String {
        let (module, function) = self.function.split_once('.').unwrap_or((&self.function, ""));
        format!("{module}_|-{}_|-{}_|-{function}", self.id, self.name)
    }
}

/// A call of an execution function, such as `cmd.run`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub function: String,
    #[serde(default)]
    pub args: Vec<Value>,
    #[serde(default)]
    pub kwargs: JsonMap,
}

impl Call {
    pub fn new(function: &str) -> Self {
        Self { function: function.into(), args: Vec::new(), kwargs: JsonMap::new() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Returned {
    Value(Value),
    /// The function ran and has a value, but reports failure, as a command with a non-zero exit code does.
    Unsuccessful(Value),
    Error(String),
}

/// A scalar as Python's `str` writes it, which is how Salt reads an argument that should be text.
pub fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(flag) => Some(if *flag { "True" } else { "False" }.into()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
    }
}

/// The Salt whose language fleetd has. Formulas choose their syntax by these grains.
pub fn salt_version_grains() -> Value {
    serde_json::json!({"saltversion": "3008.0", "saltversioninfo": [3008, 0]})
}
