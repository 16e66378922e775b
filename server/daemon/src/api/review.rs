//! What the API says about an offline plan.

use fleetd_provision::plan::{FieldChange, Impact};
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::NodeId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{FileChange, FileDiff};

/// How a fleet directory differs from each machine's present revision, going only by what the server has stored.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct OfflinePlan {
    /// The directory's `fleet.name`.
    pub fleet: Option<String>,
    /// All that were looked at.
    pub machines: Vec<NodeId>,
    /// Those on which something differs.
    pub changed: Vec<NodeId>,
    /// Those that would lose a disk or be destroyed.
    pub losing_data: Vec<NodeId>,
    /// Those whose states could not be compared, for a reason that is among the warnings.
    pub failed: Vec<NodeId>,
    pub groups: Vec<SharedDifferences>,
    /// How many differences are past the limit, and not among the groups.
    pub left_out: usize,
    /// The entries of the fleet's files and of secrets.yaml that differ, whichever machines they concern.
    pub declarations: Vec<Declaration>,
    pub guesses: Vec<Guess>,
    pub warnings: Vec<Diagnostic>,
}

/// The differences that exactly these machines have.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SharedDifferences {
    pub machines: Vec<NodeId>,
    /// Whether `‹id›` stands for each machine's id in them, and `‹host›` for its first part.
    pub has_own_names: bool,
    pub differences: Vec<Difference>,
}

impl SharedDifferences {
    pub const ID: &str = "‹id›";
    pub const HOST: &str = "‹host›";
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Difference {
    pub part: Part,
    pub change: FileChange,
    /// Like `file.managed /etc/motd`, or `VM on pve`.
    pub title: String,
    /// Arguments and requisites, or a guest's fields. A file that has no diff is here too, with its hashes.
    pub fields: Vec<FieldChange>,
    pub files: Vec<FileDiff>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "DifferingPart")]
pub enum Part {
    /// A VM or a container.
    Guest,
    State,
    /// The order in which the states run.
    Order,
}

impl Difference {
    pub fn loses_data(&self) -> bool {
        self.fields.iter().any(|field| field.impact == Some(Impact::Destructive))
    }

    pub(crate) fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let fields = self.fields.iter_mut().flat_map(|it| [Some(&mut it.field), it.from.as_mut(), it.to.as_mut()]);
        let files = self.files.iter_mut().flat_map(|it| [Some(&mut it.path), it.diff.as_mut()]);
        fields.chain(files).flatten().chain([&mut self.title])
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Declaration {
    /// Like `sites.pve` or `secrets.db-password`.
    pub name: String,
    pub change: FileChange,
}

/// Something that only the machine knows, and that was made up.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Guess {
    /// Like `states/web.sls:3: cmd.run was not asked, and "" stands in`.
    pub what: String,
    pub machines: Vec<NodeId>,
}
