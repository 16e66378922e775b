//! Where an object stands in a Terraform configuration.

use std::fmt;

use serde_json::Value;

/// What people call a resource or a module when they have no better name for it.
const PLAIN_NAMES: &[&str] =
    &["this", "main", "default", "resource", "vm", "vms", "qemu", "domain", "guest", "instance", "machine", "server"];

/// Like `module.web["a"].some_type.this[0]`.
#[derive(Debug, Clone, PartialEq)]
pub struct Address {
    whole: String,
    /// With its keys. Empty in the root module.
    pub module: String,
    /// Without any key, which is how a `removed` block must name it.
    pub resource: String,
    /// Those of its modules, the outermost first, and then its own.
    names: Vec<String>,
}

impl Address {
    /// `None` if Terraform would not have written these. What is printed can so be pasted into a file or a shell.
    pub fn new(module: &str, resource_type: &str, name: &str, key: &Value) -> Option<Self> {
        let mut names = module_names(module)?;
        if !is_identifier(resource_type) || !is_identifier(name) || module.contains(char::is_control) {
            return None;
        }
        let key = match key {
            Value::Null => String::new(),
            Value::Number(index) => format!("[{}]", index.as_u64()?),
            Value::String(key) => format!("[{}]", quoted(key)),
            _ => return None,
        };
        let modules = String::from_iter(names.iter().map(|name| format!("module.{name}.")));
        let separator = if module.is_empty() { "" } else { "." };
        names.push(name.into());
        Some(Self {
            whole: format!("{module}{separator}{resource_type}.{name}{key}"),
            module: module.into(),
            resource: format!("{modules}{resource_type}.{name}"),
            names,
        })
    }

    /// The innermost name that says something, as a profile could have it.
    pub fn telling_name(&self) -> Option<String> {
        let mut names = self.names.iter().rev().map(|name| name.to_lowercase().replace('_', "-"));
        names.find(|name| name.split('-').any(|word| !word.is_empty() && !PLAIN_NAMES.contains(&word)))
    }

    pub fn for_shell(&self) -> String {
        format!("'{}'", self.whole.replace('\'', r"'\''"))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.whole)
    }
}

fn is_identifier(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
}

/// `a` and `b`, for `module.a["x"].module.b`.
fn module_names(mut path: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    while !path.is_empty() {
        let step = path.strip_prefix(if names.is_empty() { "module." } else { ".module." })?;
        let (name, rest) = step.split_at(step.find(['.', '[']).unwrap_or(step.len()));
        names.push(is_identifier(name).then(|| name.to_owned())?);
        path = rest.strip_prefix('[').map_or(Some(rest), after_key)?;
    }
    Some(names)
}

/// What follows the `]` of a key. A key in quotes may hold one itself.
fn after_key(text: &str) -> Option<&str> {
    let Some(inside) = text.strip_prefix('"') else {
        return text.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix(']');
    };
    let mut characters = inside.chars();
    loop {
        match characters.next()? {
            '\\' => drop(characters.next()),
            '"' => return characters.as_str().strip_prefix(']'),
            _ => {}
        }
    }
}

/// As a string of Terraform's language.
fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace("${", "$${").replace("%{", "%%{")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_resource_is_named_without_keys_and_an_instance_with_them() {
        let module = r#"module.web_tier["a\"].module.x"].module.vm[10]"#;
        let address = Address::new(module, "kind", "this", &json!("it's ${x}\n")).unwrap();
        assert_eq!(address.resource, "module.web_tier.module.vm.kind.this");
        assert_eq!(address.for_shell(), format!(r#"'{module}.kind.this["it'\''s $${{x}}\n"]'"#));
        assert_eq!(address.telling_name().unwrap(), "web-tier");
        assert_eq!(Address::new("", "kind", "qemu_vm", &json!(0)).unwrap().telling_name(), None);
    }

    #[test]
    fn what_terraform_would_not_write_is_refused() {
        for module in ["web", "module.", "module.a.b", "module.a[", "module.a[x]", "module.a[\"\n\"]", "module.a }"] {
            assert_eq!(Address::new(module, "kind", "name", &Value::Null), None, "{module}");
        }
        assert_eq!(Address::new("", "kind", "a\n}", &Value::Null), None);
        assert_eq!(Address::new("", "kind", "name", &json!(-1)), None);
    }
}
