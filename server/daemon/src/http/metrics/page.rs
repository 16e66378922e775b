//! Prometheus's text format.

use std::fmt::{Display, Write};

#[derive(Default)]
pub(super) struct Page {
    pub text: String,
    family: &'static str,
}

impl Page {
    /// Starts the family `fleetd_NAME`, which the samples that follow belong to.
    pub fn family(&mut self, name: &'static str, help: &str) -> &mut Self {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.text, "# HELP fleetd_{name} {help}\n# TYPE fleetd_{name} {kind}");
        self.family = name;
        self
    }

    pub fn sample(&mut self, labels: &[(&str, &str)], value: impl Display) {
        let escaped = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let given = labels.iter().filter(|(_, value)| !value.is_empty());
        let labels: Vec<String> = given.map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).collect();
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        let _ = writeln!(self.text, "fleetd_{}{labels} {value}", self.family);
    }
}
