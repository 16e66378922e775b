//! A stored directory, loaded with no key.

use std::sync::Arc;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_store::Blobs;

use super::Revision;
use super::snapshot::StoredTree;
use crate::api::Manifest;
use crate::secrets::Vault;

impl Revision {
    /// Each file is read from `proposed` if it is there, and otherwise from `stored`.
    pub(crate) fn sealed(manifest: Manifest, stored: Blobs, proposed: Option<Blobs>) -> Result<Self, Vec<Diagnostic>> {
        let mut tree = StoredTree::new(manifest, stored);
        tree.proposed = proposed;
        Self::load_with(Arc::new(tree), None, Vault::sealed)
    }
}
