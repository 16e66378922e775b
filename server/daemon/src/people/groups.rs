//! Which of the provider's groups get which role, and over which machines.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::yaml::Node;

use crate::api::{Role, Scope};

const ROLES: [(&str, Role); 4] =
    [("planner", Role::Planner), ("viewer", Role::Viewer), ("operator", Role::Operator), ("admin", Role::Admin)];

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Grant {
    pub role: Role,
    /// `None` for the whole fleet.
    pub scope: Option<Scope>,
}

#[derive(Debug, Clone)]
pub(super) struct Groups(BTreeMap<String, Grant>);

impl Groups {
    pub fn read(node: &Node) -> Result<Self, Diagnostic> {
        let mut groups = BTreeMap::new();
        for (name, grant) in node.entries()? {
            if groups.insert(name.string()?, read_grant(grant)?).is_some() {
                return Err(name.error("this group appears twice").hint("keep one"));
            }
        }
        if groups.is_empty() {
            return Err(node
                .error("no group has a role, so nobody could sign in")
                .hint("add one, like `ops: operator`"));
        }
        Ok(Self(groups))
    }

    pub fn has(&self, group: &str) -> bool {
        self.0.contains_key(group)
    }

    /// The strongest role among these groups. Only the groups that have that role say how far it reaches.
    pub fn grant(&self, groups: &BTreeSet<String>) -> Option<Grant> {
        let grants: Vec<&Grant> = groups.iter().filter_map(|group| self.0.get(group)).collect();
        let role = grants.iter().map(|grant| grant.role).max()?;
        let mut union = Scope::default();
        for grant in grants.into_iter().filter(|grant| grant.role == role) {
            let Some(scope) = &grant.scope else { return Some(Grant { role, scope: None }) };
            union.sites.extend(scope.sites.iter().cloned());
            union.tags.extend(scope.tags.iter().cloned());
        }
        Some(Grant { role, scope: Some(union) })
    }
}

/// A role alone, or a mapping with `role` and perhaps `sites` or `tags`.
fn read_grant(node: &Node) -> Result<Grant, Diagnostic> {
    if node.as_text().is_some() {
        return Ok(Grant { role: node.choice(&ROLES)?, scope: None });
    }
    let role = node.fields(&["role", "sites", "tags"])?.required("role")?.choice(&ROLES)?;
    let scope = match (node.get("sites"), node.get("tags")) {
        (None, None) => return Ok(Grant { role, scope: None }),
        (Some(sites), None) => Scope { sites: read_names(sites)?, ..Scope::default() },
        (None, Some(tags)) => Scope { tags: read_names(tags)?, ..Scope::default() },
        (Some(_), Some(tags)) => {
            return Err(tags.error("a group is limited to sites or to tags, not to both").hint("keep one of the two"));
        }
    };
    if role == Role::Admin {
        let mistake = node.error("an admin cannot be limited to sites or tags");
        return Err(mistake.hint("give this group the role operator, or remove the limit"));
    }
    Ok(Grant { role, scope: Some(scope) })
}

/// A limit that was left empty must not come to mean the whole fleet.
fn read_names(node: &Node) -> Result<BTreeSet<String>, Diagnostic> {
    let mut names = BTreeSet::new();
    for item in node.items() {
        let name = item.string()?;
        if name.is_empty() || name.contains(|c: char| c.is_whitespace() || ",*?".contains(c)) {
            return Err(item.error(format!("`{name}` is not one name")).hint("write a list of names, like [a, b]"));
        }
        names.insert(name);
    }
    if names.is_empty() {
        return Err(node.error("this limit names nothing").hint("name at least one, or remove it for the whole fleet"));
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use fleetd_shared::diagnostic::Source;
    use fleetd_shared::yaml;

    use super::*;

    fn read(text: &str) -> Result<Groups, Diagnostic> {
        Groups::read(&yaml::parse(&Source::new("server.yaml", text))?)
    }

    #[test]
    fn the_strongest_role_holds_over_the_scopes_of_the_groups_that_have_it() {
        let groups = read(
            "staff: viewer\nops: operator\nroot: admin\nreaders: {role: viewer, sites: prod}\n\
             staging: {role: operator, sites: [staging]}\nweb: {role: operator, tags: [web]}",
        )
        .unwrap();
        let grant = |names: &str| {
            let Grant { role, scope } = groups.grant(&names.split(' ').map(String::from).collect())?;
            Some((role, scope.map(|scope| scope.to_string())))
        };
        let operator_of = |scope: &str| Some((Role::Operator, Some(scope.to_owned())));
        assert_eq!(grant("staff staging"), operator_of("site staging"));
        assert_eq!(grant("readers staging"), operator_of("site staging"));
        assert_eq!(grant("staging web other"), operator_of("site staging or tag web"));
        assert_eq!(grant("ops staging web"), Some((Role::Operator, None)));
        assert_eq!(grant("root staging"), Some((Role::Admin, None)));
        assert_eq!(grant("other OPS"), None);
    }

    #[test]
    fn a_mistake_in_a_group_is_named_and_never_means_the_whole_fleet() {
        for (text, cause) in [
            ("a: {role: operator, sites: []}", "names nothing"),
            ("a:\n  role: operator\n  tags:", "names nothing"),
            ("a: {role: operator, site: x}", "unknown key `site`"),
            ("a: {role: operator, sites: 'x, y'}", "not one name"),
            ("a: {role: operator, sites: x, tags: y}", "not to both"),
            ("a: {role: admin, sites: x}", "an admin cannot be limited"),
            ("a: {sites: x}", "`role` is missing"),
            ("a: discovery", "not one of the choices"),
            ("{}", "nobody could sign in"),
        ] {
            let said = read(text).unwrap_err().one_line();
            assert!(said.contains(cause) && said.contains("server.yaml:"), "{text}: {said}");
        }
    }
}
