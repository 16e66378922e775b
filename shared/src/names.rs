//! The name of a machine.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::diagnostic::Problem;
use crate::limits;

/// A machine's id. It is safe in a path, a URL, a label and a terminal, and is never a glob or a flag.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(Arc<str>);

impl NodeId {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The part before the first dot.
    pub fn host(&self) -> &str {
        self.0.split('.').next().unwrap_or(&self.0)
    }
}

impl FromStr for NodeId {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        if is_name(text) {
            return Ok(Self(text.into()));
        }
        Err(Problem::new(format!("`{}` is not a valid machine name", crate::text::abridge(text, 60).escape_debug()))
            .next(NAME_RULE))
    }
}

pub const NAME_RULE: &str = "use letters, digits, `-`, `_` and `.`, starting with a letter or digit";

/// The rule for the names of machines, services, secrets and tokens.
pub fn is_name(text: &str) -> bool {
    text.len() <= limits::ID_LENGTH
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

pub fn is_dns_name(text: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
            && !label.starts_with('-')
            && !label.ends_with('-')
    };
    text.len() <= limits::ID_LENGTH && text.split('.').all(is_label)
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Borrow<str> for NodeId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

crate::serde_as_text!(NodeId);

/// The host of a container image's name. Without one, the image is on Docker Hub.
pub fn registry_of(image: &str) -> Option<&str> {
    image.split_once('/').map(|(host, _)| host).filter(|host| host.contains(['.', ':']) || *host == "localhost")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_cannot_be_a_path_a_flag_or_a_glob() {
        for text in ["", "..", "a/b", "-y", "vm-*", "a b", "a\n", "é", &"a".repeat(254)] {
            assert!(text.parse::<NodeId>().is_err(), "{text:?}");
        }
        assert_eq!("vm-01.lab.example".parse::<NodeId>().unwrap().host(), "vm-01");
    }
}
