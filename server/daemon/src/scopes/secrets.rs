//! The secrets that a scope's own files may use: those that the published files give its machines anyway.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::secret::Secret;
use fleetd_shared::sync::lock;
use fleetd_sls::{PillarText, Secrets};

use crate::api::Scope;
use crate::check::sample_grains;
use crate::registry::Registry;
use crate::revisions::Revision;
use crate::secrets::{SecretsFile, SecretsKey, Vault};

/// The name and the value must both be the published ones. Anyone can copy an encrypted value to another name.
pub(super) fn usable(
    registry: &Registry,
    published: &Revision,
    scope: &Scope,
    file: &SecretsFile,
    key: &SecretsKey,
) -> BTreeSet<String> {
    if file.sealed.is_empty() {
        return BTreeSet::new();
    }
    let has_published_value = |name: &String| {
        let value = file.sealed.get(name).and_then(|sealed| key.open(sealed).ok());
        value.zip(published.vault.reveal(name).ok()).is_some_and(|(own, other)| own.digest() == other.digest())
    };
    given_to_scope(registry, published, scope).into_iter().filter(has_published_value).collect()
}

fn given_to_scope(registry: &Registry, published: &Revision, scope: &Scope) -> BTreeSet<String> {
    let recorder = Arc::new(Recorder { vault: published.vault.clone(), opened: Mutex::default() });
    let compiler = published.compiler_with(recorder.clone());
    let mut given = BTreeSet::new();
    for (id, machine) in published.fleet.machines.iter().filter(|(id, _)| registry.is_in_scope(Some(scope), id)) {
        let claimed = registry.facts.get(id).map(|facts| facts.grains());
        let grains = claimed.unwrap_or_else(|| sample_grains(published, id, machine.family));
        let pillar = compiler.pillar(&registry.subject(id, published, grains));
        let opened = std::mem::take(&mut *lock(&recorder.opened));
        // A pillar file may open each environment's secret, and pass on only one of them.
        let Ok(pillar) = pillar.map(|pillar| PillarText::of(&pillar.to_json())) else { continue };
        let is_whole_in_pillar = |name: &String| {
            let secret = published.vault.reveal(name);
            secret.is_ok_and(|secret| pillar.part_of(&secret).iter().any(|part| part.digest() == secret.digest()))
        };
        given.extend(opened.into_iter().filter(is_whole_in_pillar));
    }
    given
}

/// Notes which secrets a compile opens.
struct Recorder {
    vault: Arc<Vault>,
    opened: Mutex<BTreeSet<String>>,
}

impl Secrets for Recorder {
    fn reveal(&self, name: &str) -> Result<Secret, Problem> {
        lock(&self.opened).insert(name.into());
        self.vault.reveal(name)
    }

    fn all(&self) -> Vec<&Secret> {
        self.vault.all()
    }
}
