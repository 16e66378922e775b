//! Which machines a top file's entry or a command means.

use fleetd_shared::JsonMap;
use fleetd_shared::text::{did_you_mean, glob_matches};

use crate::Data;

/// What a target can ask about a machine.
pub trait Candidate {
    fn id(&self) -> &str;

    fn grain(&self, name: &str) -> Option<Data>;
}

impl Candidate for (&str, &JsonMap) {
    fn id(&self) -> &str {
        self.0
    }

    fn grain(&self, name: &str) -> Option<Data> {
        self.1.get(name).map(Data::from)
    }
}

#[derive(Debug, Clone)]
pub enum Target {
    Glob(String),
    List(Vec<String>),
    /// Like `os_family:Debian`.
    Grain(String),
    Tag(String),
}

impl Target {
    /// Reads a glob, `L@a,b`, `G@key:value` or `T@tag`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        match text.split_once('@') {
            _ if text.is_empty() => Err("the target is empty; use '*' for every machine".into()),
            _ if text.split(' ').any(|word| ["and", "or", "not"].contains(&word)) => {
                Err(format!("`{text}` is a compound target, which is not supported; use one glob, L@, G@ or T@"))
            }
            Some(("L", list)) => Self::of_kind("list", list),
            Some(("G", grain)) => Self::of_kind("grain", grain),
            Some(("T", tag)) => Ok(Self::Tag(tag.to_lowercase())),
            Some((other, _)) => Err(format!("`{other}@` is not a supported kind of target; use a glob, L@, G@ or T@")),
            None => Ok(Self::Glob(text.into())),
        }
    }

    /// Reads a target whose kind a top file's `match:` gives.
    pub fn of_kind(kind: &str, text: &str) -> Result<Self, String> {
        match kind {
            "compound" => Self::parse(text),
            "glob" => Ok(Self::Glob(text.into())),
            "list" => Ok(Self::List(text.split(',').map(|id| id.trim().into()).collect())),
            "grain" if text.contains(':') => Ok(Self::Grain(text.into())),
            "grain" => Err(format!("`{text}` has no value to match; write it like os_family:Debian")),
            _ => Err(format!(
                "`match: {kind}` is not supported; {}",
                did_you_mean(kind, ["glob", "list", "grain", "compound"])
            )),
        }
    }

    pub fn matches(&self, machine: &dyn Candidate) -> bool {
        match self {
            Self::Glob(pattern) => glob_matches(pattern, machine.id()),
            Self::List(ids) => ids.iter().any(|id| id == machine.id()),
            Self::Tag(tag) => machine.grain("fleetd").is_some_and(|fleetd| holds(&fleetd, &format!("tags:{tag}"))),
            Self::Grain(expression) => expression
                .split_once(':')
                .is_some_and(|(name, rest)| machine.grain(name).is_some_and(|grain| holds(&grain, rest))),
        }
    }

    /// The grains that decide this target.
    pub fn grains(&self) -> Vec<&str> {
        match self {
            Self::Grain(expression) => expression.split(':').take(1).collect(),
            Self::Glob(_) | Self::List(_) | Self::Tag(_) => Vec::new(),
        }
    }
}

/// Whether `data` matches an expression that is a pattern, or keys and then a pattern. Case does not count.
fn holds(data: &Data, expression: &str) -> bool {
    match data {
        Data::List(items) => items.iter().any(|item| holds(item, expression)),
        Data::Map(_) => {
            let below = expression.split_once(':').and_then(|(key, rest)| Some(holds(data.get(key)?, rest)));
            below.unwrap_or(expression == "*" || data.get(expression).is_some())
        }
        scalar => glob_matches(&expression.to_lowercase(), &scalar.to_string().to_lowercase()),
    }
}
