//! The functions that fleetd has, and their arguments. The compiler, the agent and the manual all read these tables.

mod functions;
mod states;

use std::collections::HashMap;
use std::sync::LazyLock;

use serde_json::Value;

pub use self::functions::{FLEET_FUNCTIONS, FunctionSignature, HOST_FUNCTIONS, MINE_GET};
pub use self::states::{GLOBAL, STATES};
use crate::diagnostic::Problem;
use crate::state::{RequisiteKind, as_flag, is_keep, is_word, scalar_text};
use crate::text::closest;
use crate::units::Mode;

/// Words from other tools and other functions, and the argument that each stands for.
const HABITS: &[(&str, &str)] = &[
    ("owner", "user"),
    ("permissions perms chmod file_mode", "mode"),
    ("mode", "file_mode"),
    ("src", "source"),
    ("dest", "name"),
    ("chdir", "cwd"),
    ("environment", "env"),
    ("become_user", "runas"),
    ("when", "onlyif"),
    ("not_if", "unless"),
    ("notify notifies", "watch_in"),
    ("subscribe subscribes", "watch"),
    ("depends_on", "require"),
];

/// What an argument's value must look like.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Text,
    /// One piece of text, or a list of them.
    Texts,
    Flag,
    Number,
    Mode,
    Any,
}

impl Kind {
    /// `None` always passes: templates write it for "not set".
    pub fn check(self, value: &Value) -> Result<(), Problem> {
        let (fits, wanted) = match (self, value) {
            (Self::Any, _) | (_, Value::Null) => return Ok(()),
            (Self::Mode, _) => return Mode::parse(&scalar_text(value).unwrap_or_else(|| value.to_string())).map(drop),
            (Self::Text, _) => (scalar_text(value).is_some(), "text"),
            (Self::Texts, Value::Array(items)) => {
                (items.iter().all(|item| item.is_null() || scalar_text(item).is_some()), "a list of text")
            }
            (Self::Texts, _) => (scalar_text(value).is_some(), "text or a list of text"),
            (Self::Flag, _) => (as_flag(value).is_some(), "True or False"),
            (Self::Number, _) => (scalar_text(value).is_some_and(|text| text.parse::<u32>().is_ok()), "a whole number"),
        };
        if fits { Ok(()) } else { Err(format!("it must be {wanted}").into()) }
    }
}

/// A state function's name and arguments.
pub struct StateSignature {
    pub name: &'static str,
    /// Groups of words like `user`, `mode:mode` and `force:flag`. A plain word takes text, and `**` any other name.
    groups: &'static [&'static str],
    /// Arguments that Salt has and fleetd lacks, separated by spaces. Using one fails the state.
    pub lacking: &'static str,
}

/// Whether a state function takes an argument.
#[derive(Debug, PartialEq, Eq)]
pub enum ArgumentSupport {
    Known(Kind),
    /// Salt has it and fleetd does not.
    Lacking,
    Unknown,
}

pub fn is_requisite(argument: &str) -> bool {
    let name = argument.strip_suffix("_in").unwrap_or(argument);
    name == "use" || RequisiteKind::parse(name).is_some()
}

impl StateSignature {
    pub fn find(name: &str) -> Option<&'static Self> {
        STATES.iter().find(|signature| signature.name == name)
    }

    pub fn arguments(&self) -> impl Iterator<Item = (&'static str, Kind)> + use<> {
        self.groups.iter().flat_map(|group| group.split_whitespace()).map(|word| match word.split_once(':') {
            None => (word, Kind::Text),
            Some((name, "list")) => (name, Kind::Texts),
            Some((name, "flag")) => (name, Kind::Flag),
            Some((name, "number")) => (name, Kind::Number),
            Some((name, "mode")) => (name, Kind::Mode),
            Some((name, _)) => (name, Kind::Any),
        })
    }

    /// A compile asks this for every argument of every state, so the table's words are read only once.
    fn kind_of(&self, argument: &str) -> Option<Kind> {
        static KINDS: LazyLock<HashMap<&str, Vec<(&str, Kind)>>> = LazyLock::new(|| {
            STATES.iter().chain([&GLOBAL]).map(|signature| (signature.name, signature.arguments().collect())).collect()
        });
        KINDS.get(self.name)?.iter().find(|(name, _)| *name == argument).map(|(_, kind)| *kind)
    }

    pub fn support_for(&self, argument: &str) -> ArgumentSupport {
        if let Some(kind) = self.kind_of(argument).or_else(|| GLOBAL.kind_of(argument)) {
            ArgumentSupport::Known(kind)
        } else if self.lacking.split(' ').chain(GLOBAL.lacking.split(' ')).any(|name| name == argument) {
            ArgumentSupport::Lacking
        } else if is_requisite(argument) || self.kind_of("**").is_some() {
            ArgumentSupport::Known(Kind::Any)
        } else {
            ArgumentSupport::Unknown
        }
    }

    /// The argument that a word is a slip for, if it is not itself one.
    pub fn meant_by(&self, word: &str) -> Option<String> {
        let lacking = self.lacking.split_whitespace().chain(GLOBAL.lacking.split_whitespace()).map(String::from);
        let names: Vec<String> = self.argument_names().filter(|name| name != "**").chain(lacking).collect();
        if names.iter().any(|name| name == word) {
            return None;
        }
        let habits = HABITS.iter().filter(|(habit, _)| habit.split(' ').any(|habit| habit == word));
        let by_habit = habits.map(|(_, meant)| meant.to_string()).find(|meant| names.contains(meant));
        by_habit.or_else(|| closest(word, names))
    }

    /// Whether this is one of Salt's values with a meaning of its own, which the argument's kind does not allow.
    pub fn takes_special(&self, argument: &str, value: &Value) -> bool {
        match (self.name, argument) {
            ("file.managed", "mode") | ("file.recurse", "file_mode") => is_keep(value),
            ("test.configurable_test_state", "changes" | "result") => is_word(value, "random"),
            (_, "stateful") => value.get(0).is_some_and(|item| item.get("test_name").is_some()),
            _ => false,
        }
    }

    pub fn argument_names(&self) -> impl Iterator<Item = String> {
        let requisites = RequisiteKind::NAMES.iter().flat_map(|(name, _)| [name.to_string(), format!("{name}_in")]);
        self.arguments().chain(GLOBAL.arguments()).map(|(name, _)| name.into()).chain(requisites)
    }
}
