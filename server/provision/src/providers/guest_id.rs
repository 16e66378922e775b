//! The id by which a provider knows a guest.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A provider's own id for a guest, unique on its site. Only providers make one or look inside: other code compares,
/// stores and shows it. A provider that knows its guests by name gives none.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct GuestId(pub(super) u32);

impl GuestId {
    /// What users know it as: in the fleet file, JSON, grains, labels and messages.
    pub const NAME: &str = "vmid";
}

impl fmt::Display for GuestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
