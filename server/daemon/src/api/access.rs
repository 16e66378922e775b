//! Who is asking, what they may do, and to which machines.

use std::collections::BTreeSet;
use std::fmt;

use fleetd_provision::fleet::Machine;
use fleetd_shared::limits;
use fleetd_shared::text::json_name;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Time;
use super::words::ago;
use crate::error::{Error, Result};

/// From the weakest to the strongest. `includes` says what each may do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// May read /sd, /metrics and Consul's API
    Discovery,
    /// May send files and make an offline plan of them, and nothing else
    Planner,
    /// May see machines, keys, the outcomes of jobs, history and the audit log, and use discovery
    Viewer,
    /// May also accept keys, plan, apply, destroy and run jobs, and so is root on every machine
    Operator,
    /// May also manage tokens, change sites and notifications, open secrets, make backups and rotate the server's keys
    Admin,
}

impl Role {
    /// Whether it may do all that the other may. An offline plan shows pillar and files, which a viewer may not see.
    pub fn includes(self, other: Self) -> bool {
        match (self, other) {
            (Self::Planner, _) => other == Self::Planner,
            (Self::Viewer, Self::Planner) => false,
            _ => self >= other,
        }
    }

    pub fn with_scope(self, scope: Option<&Scope>) -> String {
        format!("{}{}", json_name(self), scope.map(|scope| format!(" for {scope}")).unwrap_or_default())
    }
}

/// The machines that a role is limited to: those that are declared on one of the sites, or with one of the tags.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Scope {
    pub sites: BTreeSet<String>,
    pub tags: BTreeSet<String>,
}

impl Scope {
    pub(crate) fn includes(&self, other: &Self) -> bool {
        self.sites.is_superset(&other.sites) && self.tags.is_superset(&other.tags)
    }

    /// Whether a declaration puts a machine in it. A VM that exists is on the site where it was made.
    pub(crate) fn has(&self, machine: &Machine, recorded_site: Option<&String>) -> bool {
        let site = recorded_site.or(machine.vm.as_ref().map(|vm| &vm.spec.site));
        site.is_some_and(|site| self.sites.contains(site)) || !self.tags.is_disjoint(&machine.tags)
    }
}

/// What a snapshot from someone with a scope is limited to.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ScopeLimit {
    pub scope: Scope,
    /// The names of the secrets that its machines may be given.
    pub secrets: BTreeSet<String>,
}

impl fmt::Display for Scope {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sites = self.sites.iter().map(|site| format!("site {site}"));
        let tags = self.tags.iter().map(|tag| format!("tag {tag}"));
        out.write_str(&sites.chain(tags).collect::<Vec<_>>().join(" or "))
    }
}

/// Every person's name has this in it, like `ada#3f9a1c02`, and no token's can.
pub const PERSON_MARK: char = '#';

/// Whoever is making a request.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Caller {
    /// A token's name, a person's, or a user on the server's socket.
    pub name: String,
    pub role: Role,
    /// `None` for the whole fleet.
    #[serde(default)]
    pub scope: Option<Scope>,
    /// Like `socket`, `https 192.0.2.7` or `console 192.0.2.7`.
    pub via: String,
    /// When their token or sign-in stops working.
    #[schemars(with = "Option<Time>")]
    pub expires: Option<Timestamp>,
}

impl Caller {
    /// Someone who needs no token.
    pub(crate) fn new(name: String, role: Role, via: String) -> Self {
        Self { name, role, scope: None, via, expires: None }
    }

    pub fn scope(&self) -> Option<&Scope> {
        self.scope.as_ref()
    }

    /// Like `operator` or `operator for tag staging`.
    pub fn role_text(&self) -> String {
        self.role.with_scope(self.scope())
    }

    /// For what concerns the whole fleet.
    pub(crate) fn require_no_scope(&self, what: &str) -> Result<()> {
        match self.scope() {
            Some(scope) => Err(Error::forbidden(
                format!("{} is limited to {scope}, and {what} takes a role for the whole fleet", self.title()),
                "ask someone who has one",
            )),
            None => Ok(()),
        }
    }

    fn is_person(&self) -> bool {
        self.name.contains(PERSON_MARK)
    }

    /// How a message names them: `the token ci`, or `ada#3f9a1c02`.
    pub(crate) fn title(&self) -> String {
        if self.is_person() { self.name.clone() } else { format!("the token {}", self.name) }
    }

    pub(crate) fn expiry_notice(&self) -> Option<String> {
        if self.is_person() {
            return None;
        }
        let (name, expires) =
            (&self.name, self.expires.filter(|time| *time < Timestamp::now() + limits::API_TOKEN_NOTICE)?);
        Some(format!("the token {name} expires {}; an admin extends it with `fleetd token renew {name}`", ago(expires)))
    }
}
