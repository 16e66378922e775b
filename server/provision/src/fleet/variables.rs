//! `vars:` and `${name}`. Values are put into the parsed tree, so a variable's text can never become YAML.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::edition::Edition;
use fleetd_shared::limits;
use fleetd_shared::text::{abridge, closest, did_you_mean};
use fleetd_shared::yaml::{Kind, Node, Scalar};

use super::position::Position;
use crate::first_boot::values;

const NAME_RULE: &str = "use letters, digits, `_` and `-`, starting with a letter or `_`";

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
}

#[derive(Default)]
pub(super) struct Variables {
    edition: Edition,
    values: BTreeMap<String, Node>,
    declared: BTreeSet<String>,
    /// The keys of the overrides that `vars:` lacks, until something uses them.
    unclaimed: BTreeMap<String, Node>,
    /// The variables that are being expanded, outermost first.
    open: Vec<String>,
    spent_values: usize,
    spent_bytes: usize,
}

impl Variables {
    pub fn new(edition: Edition) -> Self {
        Self { edition, ..Self::default() }
    }

    pub fn declare(&mut self, vars: &Node) -> Result<(), Diagnostic> {
        for (key, value) in vars.entries()? {
            self.declared.insert(name_of(key)?);
            self.values.insert(name_of(key)?, value.clone());
        }
        Ok(())
    }

    pub fn override_with(&mut self, key: &Node, value: Node) -> Result<(), Diagnostic> {
        let name = name_of(key)?;
        if !self.declared.contains(&name) {
            self.unclaimed.insert(name.clone(), key.clone());
        }
        self.values.insert(name, value);
        Ok(())
    }

    /// A flag's value is text. It is a number or a boolean if it reads as one and does not replace text.
    pub fn override_with_flag(&mut self, key: &Node, value: &Node) -> Result<(), Diagnostic> {
        let text = value.as_text().unwrap_or_default();
        let replaces_text = matches!(self.values.get(key.text()?).and_then(Node::as_scalar), Some(Scalar::Text(_)));
        let kind = match Scalar::resolve(text) {
            Scalar::Int(_) | Scalar::Float(_) | Scalar::Bool(_) if !replaces_text => Kind::Plain(text.into()),
            _ => Kind::Quoted(text.replace("${", "$${")),
        };
        self.override_with(key, Node { kind, ..value.clone() })
    }

    /// Finds the mistakes in variables that nothing uses.
    pub fn check_values(&mut self) -> Result<(), Diagnostic> {
        for (name, mut value) in self.values.clone() {
            self.open = vec![name];
            self.expand(&mut value, Position::Elsewhere, 0)?;
        }
        self.open.clear();
        Ok(())
    }

    pub fn expand_document(&mut self, document: &mut Node) -> Result<(), Diagnostic> {
        self.open.clear();
        self.expand(document, Position::Document, 0)
    }

    pub fn expand_cloud_config(&mut self, config: &mut Node) -> Result<(), Diagnostic> {
        self.open.clear();
        self.expand(config, Position::CloudConfig, 0)
    }

    /// An override that has no effect is most likely a slip.
    pub fn unclaimed(&self) -> impl Iterator<Item = Diagnostic> {
        self.unclaimed.iter().map(|(name, key)| {
            let hint = closest(name, &self.declared)
                .map_or("leave it out, or declare it under `vars:`".into(), |near| format!("did you mean `{near}`?"));
            key.error(format!("nothing declares or uses the variable `{name}`")).hint(hint)
        })
    }

    fn expand(&mut self, node: &mut Node, position: Position, depth: usize) -> Result<(), Diagnostic> {
        self.spend(node, depth)?;
        match &mut node.kind {
            Kind::List(items) => items.iter_mut().try_for_each(|item| self.expand(item, position.of_item(), depth + 1)),
            Kind::Map(entries) => self.expand_entries(entries, position, depth + 1),
            Kind::Plain(text) | Kind::Quoted(text) if text.contains("${") => {
                let text = text.clone();
                let whole = text.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
                match whole.filter(|name| self.values.contains_key(*name)) {
                    Some(name) => {
                        let value = self.value(name, node, depth)?;
                        (node.kind, node.tag) = (value.kind, node.tag.take().or(value.tag));
                    }
                    None => node.kind = Kind::Quoted(self.interpolate(&text, node, position, depth)?),
                }
                Ok(())
            }
            Kind::Plain(_) | Kind::Quoted(_) => Ok(()),
        }
    }

    fn expand_entries(
        &mut self,
        entries: &mut [(Node, Node)],
        position: Position,
        depth: usize,
    ) -> Result<(), Diagnostic> {
        let mut has_new_keys = false;
        for (key, _) in entries.iter_mut() {
            self.spend(key, depth)?;
            if let Some(text) = key.as_text().filter(|text| text.contains("${")) {
                key.kind = Kind::Quoted(self.interpolate(text, key, position, depth)?);
                has_new_keys = true;
            }
        }
        let positions: Vec<Position> =
            entries.iter().map(|(key, _)| position.under(key.as_text().unwrap_or_default(), entries)).collect();
        for ((_, value), position) in entries.iter_mut().zip(positions) {
            self.expand(value, position, depth)?;
        }
        let mut seen = HashMap::new();
        for (key, _) in entries.iter().filter(|_| has_new_keys) {
            let name = key.as_text().unwrap_or_default();
            if let Some(first) = seen.insert(name, &key.at) {
                let twice = key.error(format!("`{name}` appears twice once variables are filled in"));
                return Err(twice.hint(format!("rename this one or the one at {first}")));
            }
        }
        Ok(())
    }

    fn interpolate(&mut self, text: &str, node: &Node, position: Position, depth: usize) -> Result<String, Diagnostic> {
        let (mut out, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once("${") {
            out.push_str(before);
            rest = after;
            let length = after.find(['}', '$']).filter(|end| after[*end..].starts_with('}'));
            match length.map(|length| &after[..length]) {
                _ if before.ends_with('$') => out.push('{'),
                Some(name) if self.values.contains_key(name) => {
                    out.push_str(text_of(name, &self.value(name, node, depth)?, node)?);
                    rest = &after[name.len() + 1..];
                }
                Some(name) if name.starts_with("vm.") && position.has_vm_values(self.edition) => {
                    out.push_str(&vm_value(name, node)?);
                    rest = &after[name.len() + 1..];
                }
                _ if position.keeps_unknown_names(self.edition) => out.push_str("${"),
                name => return Err(self.unknown(name, node)),
            }
        }
        Ok(out + rest)
    }

    fn value(&mut self, name: &str, user: &Node, depth: usize) -> Result<Node, Diagnostic> {
        if self.open.iter().any(|open| open == name) {
            let circle = user.error(format!("the variable `{name}` is made of itself"));
            return Err(circle.hint(format!("break the circle {} -> {name}", self.open.join(" -> "))));
        }
        self.unclaimed.remove(name);
        let mut value = self.values[name].clone();
        self.open.push(name.into());
        self.expand(&mut value, Position::Elsewhere, depth + 1)?;
        self.open.pop();
        Ok(value)
    }

    /// Counts what variables add. The files' own size has been limited by the parser.
    fn spend(&mut self, node: &Node, depth: usize) -> Result<(), Diagnostic> {
        let Some(outermost) = self.open.first() else { return Ok(()) };
        self.spent_values += 1;
        self.spent_bytes += node.as_text().map_or(0, str::len);
        let limit = if depth > limits::DEPTH {
            format!("nests deeper than the limit of {}", limits::DEPTH)
        } else if self.spent_values > limits::VALUES || self.spent_bytes > limits::TEXT {
            format!("takes the fleet past the limit of {} values or {}", limits::VALUES, limits::bytes(limits::TEXT))
        } else {
            return Ok(());
        };
        Err(self.values[outermost]
            .error(format!("the variable `{outermost}` {limit}"))
            .hint("look for variables of variables, and put what many machines share in a profile"))
    }

    fn unknown(&self, name: Option<&str>, node: &Node) -> Diagnostic {
        const LITERAL: &str = "write `$${` for a literal `${`";
        let Some(name) = name else {
            return node.error("this `${` is not closed").hint(format!("add the `}}`, or {LITERAL}"));
        };
        let hint = match closest(name.trim(), self.values.keys()) {
            Some(near) => format!("did you mean `${{{near}}}`? If not, {LITERAL}"),
            None if values::NAMES.contains(&name) => {
                "a VM's own values are only for `cloud_init` and `network_config`".into()
            }
            None if is_name(name) => format!("declare it under `vars:`, pass --var {name}=VALUE, or {LITERAL}"),
            None => format!("{NAME_RULE}, or {LITERAL}"),
        };
        node.error(format!("there is no variable `{}`", abridge(name, 60))).hint(hint)
    }
}

fn vm_value(name: &str, user: &Node) -> Result<String, Diagnostic> {
    if values::NAMES.contains(&name) {
        return Ok(values::placeholder(name));
    }
    Err(user.error(format!("a VM has no value `{}`", abridge(name, 60))).hint(did_you_mean(name, values::NAMES)))
}

fn name_of(key: &Node) -> Result<String, Diagnostic> {
    match key.text()? {
        name if is_name(name) => Ok(name.into()),
        name => Err(key.error(format!("`{}` is not a valid variable name", abridge(name, 60))).hint(NAME_RULE)),
    }
}

fn text_of<'a>(name: &str, value: &'a Node, user: &Node) -> Result<&'a str, Diagnostic> {
    let what = match (&value.kind, &value.tag) {
        (_, Some(tag)) => format!("a `{tag}`"),
        _ if value.is_null() => {
            let empty = user.error(format!("the variable `{name}` has no value"));
            return Err(empty.hint(format!("give it one at {}, or pass --var {name}=VALUE", value.at)));
        }
        (Kind::Plain(text) | Kind::Quoted(text), _) => return Ok(text),
        (Kind::List(_), _) => "a list".into(),
        (Kind::Map(_), _) => "a mapping".into(),
    };
    Err(user
        .error(format!("the variable `{name}` is {what}, which cannot be part of a text or a key"))
        .hint(format!("write `${{{name}}}` alone as the value")))
}
