//! Pillar and other structured values, with Python's rules: ordered mappings whose keys need not be text.

use std::collections::HashSet;
use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::yaml::{Kind, Node, Scalar};
use indexmap::IndexMap;
use serde_json::Value;

/// A mapping that keeps its order, and whose keys may be any value.
pub type Map = IndexMap<Data, Data>;
type Child<'a> = (Option<&'a Data>, &'a Data);

/// A value of pillar, grains or a state, with the types that YAML and Jinja share.
#[derive(Debug, Clone, PartialEq)]
pub enum Data {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    List(Vec<Data>),
    Map(Box<Map>),
}

impl Eq for Data {}

impl Hash for Data {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        match self {
            Self::Text(text) => text.hash(hasher),
            Self::Int(number) => number.hash(hasher),
            other => std::mem::discriminant(other).hash(hasher),
        }
    }
}

impl From<&str> for Data {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl FromIterator<(Data, Data)> for Data {
    fn from_iter<I: IntoIterator<Item = (Data, Data)>>(entries: I) -> Self {
        Self::Map(Box::new(entries.into_iter().collect()))
    }
}

impl From<&Value> for Data {
    fn from(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(flag) => Self::Bool(*flag),
            Value::Number(number) => {
                number.as_i64().map_or(Self::Float(number.as_f64().unwrap_or_default()), Self::Int)
            }
            Value::String(text) => text.as_str().into(),
            Value::Array(items) => Self::List(items.iter().map(Self::from).collect()),
            Value::Object(map) => Self::from(map),
        }
    }
}

impl From<&fleetd_shared::JsonMap> for Data {
    fn from(map: &fleetd_shared::JsonMap) -> Self {
        map.iter().map(|(key, value)| (key.as_str().into(), value.into())).collect()
    }
}

impl Data {
    pub fn empty_map() -> Self {
        Self::Map(Box::default())
    }

    pub fn from_node(node: &Node) -> Result<Self, Diagnostic> {
        Self::from_tagged(node, &|node, tag| {
            Err(node.error(format!("the YAML tag `{tag}` is not supported here")).hint("put the value in quotes"))
        })
    }

    /// `tagged` gives the value of each node that has a tag.
    pub fn from_tagged(
        node: &Node,
        tagged: &dyn Fn(&Node, &str) -> Result<Self, Diagnostic>,
    ) -> Result<Self, Diagnostic> {
        let convert = |node| Self::from_tagged(node, tagged);
        match (&node.tag, &node.kind) {
            (Some(tag), _) => tagged(node, tag),
            (_, Kind::List(items)) => items.iter().map(convert).collect::<Result<_, _>>().map(Self::List),
            (_, Kind::Map(entries)) => {
                entries.iter().map(|(key, value)| Ok((convert(key)?, convert(value)?))).collect()
            }
            _ => Ok(match node.as_scalar().unwrap_or(Scalar::Null) {
                Scalar::Null => Self::Null,
                Scalar::Bool(flag) => Self::Bool(flag),
                Scalar::Int(number) => Self::Int(number),
                Scalar::Float(number) => Self::Float(number),
                Scalar::Text(text) => text.into(),
            }),
        }
    }

    pub fn to_json(&self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Bool(flag) => (*flag).into(),
            Self::Int(number) => (*number).into(),
            Self::Float(number) => (*number).into(),
            Self::Text(text) => text.as_str().into(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Map(map) => map.iter().map(|(key, value)| (key.json_key(), value.to_json())).collect(),
        }
    }

    /// For a list or a mapping: its brackets, and its values with their keys.
    pub(crate) fn children(&self) -> Option<([char; 2], Vec<Child<'_>>)> {
        match self {
            Self::List(items) => Some((['[', ']'], items.iter().map(|item| (None, item)).collect())),
            Self::Map(map) => Some((['{', '}'], map.iter().map(|(key, value)| (Some(key), value)).collect())),
            _ => None,
        }
    }

    pub(crate) fn json_key(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            other => other.to_json().to_string(),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        match self {
            Self::Map(map) => map.get(&Self::from(key)).or_else(|| map.get(&Self::Int(key.parse().ok()?))),
            Self::List(items) => match key.parse::<usize>() {
                Ok(index) => items.get(index),
                Err(_) => items.iter().filter(|item| matches!(item, Self::Map(_))).find_map(|item| item.get(key)),
            },
            _ => None,
        }
    }

    /// Follows a path like `users:ann:shell`.
    pub fn lookup(&self, path: &str) -> Option<&Self> {
        path.split(':').try_fold(self, Self::get)
    }

    /// Mappings merge at every depth. Anything else is replaced, lists too unless they are to join.
    pub fn merge(&mut self, other: Self, lists_join: bool) {
        match (self, other) {
            (Self::Map(map), Self::Map(other)) => {
                for (key, value) in *other {
                    map.entry(key).or_insert(Self::Null).merge(value, lists_join);
                }
            }
            (Self::List(items), Self::List(more)) if lists_join => {
                let known: HashSet<&Self> = items.iter().collect();
                let new: Vec<Self> = more.into_iter().filter(|item| !known.contains(item)).collect();
                items.extend(new);
            }
            (this, other) => *this = other,
        }
    }
}

/// Python's `str`.
impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("None"),
            Self::Bool(flag) => f.write_str(if *flag { "True" } else { "False" }),
            Self::Int(number) => write!(f, "{number}"),
            Self::Float(number) => f.write_str(&float_text(*number)),
            Self::Text(text) => f.write_str(text),
            Self::List(_) | Self::Map(_) => write!(f, "{}", crate::jinja::to_value(self)),
        }
    }
}

/// A float as Python writes it.
pub(crate) fn float_text(number: f64) -> String {
    let mut text = format!("{number:?}").to_lowercase();
    if let Some((mantissa, exponent)) = text.clone().split_once('e') {
        text.clear();
        let _ = write!(text, "{mantissa}e{:+03}", exponent.parse::<i32>().unwrap_or_default());
    }
    text
}
