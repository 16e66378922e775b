//! A call's arguments, as people type them and as they are shown.

use fleetd_shared::diagnostic::Source;
use fleetd_shared::signatures::FunctionSignature;
use fleetd_shared::state::{Call, scalar_text};
use fleetd_shared::yaml::{self, Kind};
use serde_json::Value;

/// A required argument is text, except these.
const DATA: &[&str] = &["val", "grains", "cmds", "groups"];

/// `key=value` names an argument, unless it stands where the command itself is expected, as in `cmd.run 'A=1 env'`.
pub fn parse_call(function: &str, arguments: &[String]) -> Result<Call, String> {
    let signature = FunctionSignature::find(function)?;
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
            None if call.args.len() < signature.required && !DATA.contains(&signature.parameters[call.args.len()]) => {
                call.args.push(argument.as_str().into())
            }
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

/// Named arguments that often carry passwords are left out.
pub(crate) fn shown_arguments(call: &Call) -> String {
    let text = |value: &Value| scalar_text(value).unwrap_or_else(|| value.to_string());
    let is_private = |name: &str| ["pillar", "stdin", "env", "contents"].contains(&name) || name.contains("pass");
    let named = call
        .kwargs
        .iter()
        .map(|(name, value)| format!("{name}={}", if is_private(name) { "…".into() } else { text(value) }));
    call.args.iter().map(text).chain(named).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzing_a_calls_arguments() {
        fleetd_fuzz::texts(&["state.apply|a,b|pillar={a: [1]}|test=True", "cmd.run|echo a=b|timeout=5"], |text| {
            let words: Vec<String> = text.split('|').map(String::from).collect();
            parse_call(&words[0], &words[1..]).map(|call| shown_arguments(&call)).is_ok()
        });
    }
}
