//! Service files in Consul's format, as JSON or HCL.

use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Location, Source};
use fleetd_shared::service::Service;
use fleetd_shared::{JsonMap, limits};
use serde_json::Value;

/// Consul's fields that mean nothing for discovery. They are compared without case or underscores, as Consul does.
const IGNORED: &[&str] =
    &["weights", "enabletagoverride", "token", "taggedaddresses", "connect", "kind", "proxy", "namespace"];

pub(super) fn parse(source: &Arc<Source>, warnings: &mut Vec<String>) -> Result<Vec<Service>, Diagnostic> {
    let document = document(source)?;
    let blocks: Vec<&Value> = (document.iter())
        .filter(|(key, _)| key.eq_ignore_ascii_case("service") || key.eq_ignore_ascii_case("services"))
        .flat_map(|(_, value)| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice))
        .collect();
    if blocks.is_empty() && !document.is_empty() {
        return Err(source
            .line(1)
            .error("the file declares no service")
            .hint("put the fields inside `service`, or a list `services`"));
    }
    let service = |block: &Value| {
        let block = block.as_object().ok_or_else(|| locate(source, "service").error("a service must be an object"))?;
        let mut fields = JsonMap::new();
        for (key, value) in block {
            match key.to_ascii_lowercase() {
                key if key == "check" || key == "checks" => {
                    let warning =
                        locate(source, &key).error("health checks are not run, but the service is registered");
                    warnings.push(warning.one_line());
                }
                key if IGNORED.contains(&key.replace('_', "").as_str()) => {}
                key => drop(fields.insert(key, value.clone())),
            }
        }
        Service::from_fields(&fields).map_err(|error| locate(source, &error.field).error(error.to_string()))
    };
    blocks.into_iter().map(service).collect()
}

fn document(source: &Arc<Source>) -> Result<JsonMap, Diagnostic> {
    let text = &source.text;
    if text.trim().is_empty() {
        return Ok(JsonMap::new());
    }
    if source.name.ends_with(".json") || text.trim_start().starts_with('{') {
        return serde_json::from_str(text)
            .map_err(|error| source.line(error.line()).error(format!("invalid JSON: {error}")));
    }
    // The HCL parser recurses without a limit of its own.
    if text.matches(['{', '[', '(', '?', '!']).count() > limits::DEPTH * 10 {
        return Err(source.line(1).error("the file has too many blocks").hint("split it, or write it as JSON"));
    }
    let parsing = std::thread::scope(|scope| {
        const STACK: usize = 64 << 20;
        std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, || hcl::from_str(text)).ok()?.join().ok()
    });
    parsing.ok_or_else(|| source.line(1).error("the file could not be parsed"))?.map_err(|error| {
        let (line, message) = match &error {
            hcl::Error::Parse(error) => (error.location().line(), error.message().to_owned()),
            other => (1, other.to_string()),
        };
        source
            .line(line)
            .error(format!("invalid HCL: {message}"))
            .hint("write one attribute a line, with no commas between them")
    })
}

/// Neither parser keeps places, so this is the first line that has the word.
fn locate(source: &Arc<Source>, word: &str) -> Location {
    let has_word =
        |line: &str| line.split(|c: char| !c.is_alphanumeric() && c != '_').any(|part| part.eq_ignore_ascii_case(word));
    source.line(source.text.lines().position(has_word).unwrap_or(0) + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, text: &str) -> Result<Vec<Service>, Diagnostic> {
        parse(&Source::new(name, text), &mut Vec::new())
    }

    #[test]
    fn every_form_gives_the_same_service() {
        let expected = Service {
            name: "web".into(),
            id: "web".into(),
            port: Some(80),
            tags: vec!["a".into()],
            ..Service::default()
        };
        for (name, text) in [
            ("a.json", r#"{"service": {"name": "web", "port": 80, "tags": ["a"], "enable_tag_override": false}}"#),
            ("a.json", r#"{"services": [{"Name": "web", "Port": "80", "Tags": ["a"], "Address": ""}]}"#),
            ("a.hcl", r#"{"service": {"name": "web", "port": 80, "tags": ["a"]}}"#),
            ("a.hcl", "# web\nservice {\n  name = \"web\"\n  port = 80\n  tags = [\"a\"]\n}\n"),
        ] {
            assert_eq!(read(name, text).unwrap(), std::slice::from_ref(&expected), "{text}");
        }
    }

    #[test]
    fn mistakes_name_their_line() {
        for (name, text, expected) in [
            (
                "a.json",
                "{\"service\": {\n\"name\": \"web\",\n\"prot\": 80}}",
                "a.json:3: `prot`: a service has no such field; did you mean `port`?",
            ),
            ("a.json", "{\"service\":\n{,}}", "a.json:2: invalid JSON"),
            ("a.hcl", "service {\n  name = \"web\",\n}", "a.hcl:2: invalid HCL"),
            ("a.json", "{\"name\": \"web\"}", "a.json:1: the file declares no service"),
            ("a.hcl", &format!("a = {}", "[".repeat(100_000)), "a.hcl:1: the file has too many blocks"),
        ] {
            let error = read(name, text).unwrap_err().one_line();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
