//! Short and long names. With `ids: fqdn` a VM's id is `db-01.lab.example`, and people also call it `db-01`.

use std::collections::BTreeSet;

use fleetd_provision::fleet::Settings;
use fleetd_shared::diagnostic::Problem;
use fleetd_shared::names::NodeId;
use fleetd_sls::target::{Pattern, Target};

/// The id that a name means. An exact id always means itself, and so does a name that fits no machine.
pub fn resolve(name: &NodeId, settings: &Settings, known: &BTreeSet<NodeId>) -> Result<NodeId, Problem> {
    if !settings.fqdn_ids || name.as_str().contains('.') || known.contains(name) {
        return Ok(name.clone());
    }
    let fitting: Vec<&NodeId> = known.iter().filter(|id| id.host() == name.as_str()).collect();
    match fitting[..] {
        [] => Ok(name.clone()),
        [only] => Ok(only.clone()),
        [first, second, ..] => {
            Err(Problem::new(format!("`{name}` could be {first} or {second}")).next("give the whole name"))
        }
    }
}

/// Puts ids in place of a target's short names. Globs and regular expressions are left to match whole ids.
pub(crate) fn resolve_target(
    target: &mut Target,
    settings: &Settings,
    known: &BTreeSet<NodeId>,
) -> Result<(), Problem> {
    let lengthen = |text: &mut String| {
        if let Ok(name) = text.parse() {
            *text = resolve(&name, settings, known)?.to_string();
        }
        Ok(())
    };
    match target {
        Target::Id(Pattern::Glob(text)) => lengthen(text),
        Target::List(names) => names.iter_mut().try_for_each(lengthen),
        Target::Not(inner) => resolve_target(inner, settings, known),
        Target::All(terms) | Target::Any(terms) => {
            terms.iter_mut().try_for_each(|term| resolve_target(term, settings, known))
        }
        Target::Id(Pattern::Regex(_))
        | Target::Tag(_)
        | Target::Service(_)
        | Target::Network(_)
        | Target::Grain(_)
        | Target::Pillar(_) => Ok(()),
    }
}

/// The id of a VM that is declared under this name.
pub fn id_of_vm(name: &NodeId, settings: &Settings) -> Result<NodeId, Problem> {
    match &settings.domain {
        Some(domain) if settings.fqdn_ids && !name.as_str().contains('.') => format!("{name}.{domain}").parse(),
        _ => Ok(name.clone()),
    }
}

/// The shortest name under which the files can declare the VM with this id.
pub fn declared_name<'a>(id: &'a str, settings: &Settings) -> &'a str {
    match id.split_once('.') {
        Some((host, domain)) if settings.fqdn_ids && settings.domain.as_deref() == Some(domain) => host,
        _ => id,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolved(name: &str, fqdn_ids: bool) -> Result<String, Problem> {
        let settings = Settings { domain: Some("lab.example".into()), fqdn_ids, ..Settings::default() };
        let known = ["db.lab.example", "web.lab.example", "web.dmz.example", "nas", "nas.lab.example"];
        let known = known.iter().map(|id| id.parse().unwrap()).collect();
        resolve(&name.parse().unwrap(), &settings, &known).map(|id| id.to_string())
    }

    #[test]
    fn a_short_name_means_one_machine_or_is_refused() {
        assert_eq!(resolved("db", true).unwrap(), "db.lab.example");
        assert!(resolved("web", true).unwrap_err().cause.contains("web.dmz.example or web.lab.example"));
        for unchanged in ["db.lab.example", "db.lab", "nas", "unknown"] {
            assert_eq!(resolved(unchanged, true).unwrap(), unchanged);
        }
    }

    #[test]
    fn names_are_exact_unless_ids_have_the_domain() {
        assert_eq!([resolved("db", false).unwrap(), resolved("web", false).unwrap()], ["db", "web"]);
    }
}
