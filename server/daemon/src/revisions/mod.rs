//! A fleet directory, loaded: its declarations, its secrets and a compiler for its states.

mod diff;
mod history;
mod kept_secrets;
mod loaded;
mod placement;
mod sealed;
mod snapshot;
mod snapshots;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fleetd_provision::fleet::{Fleet, PillarSettings, Settings};
use fleetd_provision::providers::GuestId;
use fleetd_provision::vm::Vm;
use fleetd_shared::JsonMap;
use fleetd_shared::address::DEFAULT_PORT;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use fleetd_shared::tree::Tree;
use fleetd_sls::{Compiler, Dialect, Occasion, Options, PillarRules, SlsName, Subject};
use serde_json::json;

pub(crate) use self::history::Revisions;
pub(crate) use self::loaded::Loaded;
pub(crate) use self::placement::{Placement, Slot};
use crate::api::Outcome;
use crate::secrets::{SECRETS_FILE, SecretsFile, SecretsKey, Vault};

/// All that compiling and planning read, from one state of the fleet directory.
pub struct Revision {
    /// `None` for a directory that the server has not stored.
    pub snapshot: Option<Digest>,
    pub tree: Arc<dyn Tree>,
    pub fleet: Fleet,
    pub secrets: SecretsFile,
    pub vault: Arc<Vault>,
    pub compiler: Compiler,
}

impl Revision {
    /// Without a key, secrets are placeholders.
    pub fn load(tree: Arc<dyn Tree>, key: Option<&SecretsKey>) -> Result<Self, Vec<Diagnostic>> {
        Self::load_with(tree, |secrets, credentials| Vault::open(secrets, key, credentials))
    }

    /// `vault` also gets the names of the secrets that are credentials.
    fn load_with(
        tree: Arc<dyn Tree>,
        vault: impl FnOnce(&SecretsFile, BTreeSet<String>) -> Vault,
    ) -> Result<Self, Vec<Diagnostic>> {
        tree.edition().refuse(|| fleetd_sls::misnamed_file(&*tree)).map_err(|mistake| vec![mistake])?;
        let tree = fleetd_sls::with_formulas(tree);
        let secrets = tree.contains(SECRETS_FILE).then(|| SecretsFile::parse(&tree.source(SECRETS_FILE)?)).transpose();
        let (fleet, secrets) = match (Fleet::load(&*tree), secrets) {
            (Ok(fleet), Ok(secrets)) => (fleet, secrets.unwrap_or_default()),
            (fleet, secrets) => return Err(fleet.err().into_iter().flatten().chain(secrets.err()).collect()),
        };
        let of_sites = fleet.sites.values().filter_map(|site| site.credential());
        let credentials = of_sites.chain(fleet.notify.values().flat_map(|destination| destination.credentials()));
        let credentials = credentials.filter_map(|credential| credential.secret_name()).map(String::from);
        let vault = Arc::new(vault(&secrets, credentials.collect()));
        let compiler =
            Compiler::new(tree.clone(), vault.clone(), options(&fleet.settings).map_err(|mistake| vec![mistake])?);
        Ok(Self { snapshot: None, tree, fleet, secrets, vault, compiler })
    }

    /// Whether it declares the site, and without a mistake.
    pub(crate) fn has_working_site(&self, name: &str) -> bool {
        self.fleet.sites.get(name).is_some_and(|site| site.mistake().is_none())
    }

    /// For each destination under `notify:`, a digest of all that decides who is told what.
    pub(crate) fn destination_fingerprints(&self) -> BTreeMap<&String, Digest> {
        let secrets = |name: &str| self.vault.credential(name);
        self.fleet.notify.iter().map(|(name, it)| (name, it.fingerprint(&*self.tree, &secrets))).collect()
    }

    /// Lays what the server knows about a machine over what the machine claims.
    pub fn subject(&self, id: &NodeId, claimed: JsonMap, vm: Option<&Vm>) -> Subject {
        self.subject_on(DEFAULT_PORT, id, claimed, vm)
    }

    /// For a server that listens on this port.
    pub(crate) fn subject_on(&self, port: u16, id: &NodeId, claimed: JsonMap, vm: Option<&Vm>) -> Subject {
        let machine = self.fleet.machines.get(id);
        let site = vm.map(|vm| &vm.spec).or_else(|| Some(&machine?.vm.as_ref()?.spec)).map(|spec| &spec.site);
        let tags: Vec<&String> = machine.into_iter().flat_map(|machine| &machine.tags).collect();
        let mut trusted = machine.map(|machine| machine.grains.clone()).unwrap_or_default();
        trusted.insert("id".into(), id.as_str().into());
        let server = self.fleet.settings.servers.first().map(|it| it.or_port(port));
        let guest_id = vm.and_then(|vm| vm.guest_id);
        let mut own = json!({"tags": tags, "site": site, GuestId::NAME: guest_id, "server": server});
        let allowed = self.fleet.settings.discovery.allow.iter();
        let scrapers: Vec<String> = allowed.filter(|it| !it.addr().is_loopback()).map(ToString::to_string).collect();
        if !scrapers.is_empty() {
            own["discovery_allow"] = scrapers.into();
        }
        trusted.insert("fleetd".into(), own);

        let states = machine.into_iter().flat_map(|machine| &machine.states);
        Subject {
            id: id.clone(),
            trusted_grains: trusted.keys().cloned().collect(),
            grains: claimed.into_iter().chain(trusted).collect(),
            states: states
                .map(|name| SlsName { name: name.as_text().unwrap_or_default().into(), at: Some(name.at.clone()) })
                .collect(),
            pillar: machine.map(|machine| machine.pillar.clone()).unwrap_or_default(),
            occasion: Occasion::now(),
        }
    }

    /// Hides this revision's secrets in what is about to be shown or stored.
    pub fn mask(&self, outcome: &mut Outcome) {
        let vault = &self.vault;
        match outcome {
            Outcome::Value { value, .. } => vault.mask_value(value),
            Outcome::Mistakes(mistakes) => vault.mask_diagnostics(mistakes),
            Outcome::Error(text) | Outcome::NoAnswer(text) | Outcome::Skipped(text) => vault.mask(text),
            Outcome::States(results) => results.iter_mut().for_each(|result| self.mask_result(result)),
        }
    }

    pub(crate) fn mask_result(&self, result: &mut StateResult) {
        let texts = [&mut result.id, &mut result.name, &mut result.comment].into_iter().chain(&mut result.warnings);
        texts.for_each(|text| self.vault.mask(text));
        self.vault.mask_map(&mut result.changes);
    }
}

fn options(settings: &Settings) -> Result<Options, Diagnostic> {
    let PillarSettings { trust_grains, merge_lists, overwrite, includes_override } = settings.pillar;
    let [sls, files] = settings.jinja.each_ref().map(|given| given.iter().try_fold(Dialect::default(), Dialect::with));
    Ok(Options {
        pillar: PillarRules { trust_grains, merge_lists, overwrite, includes_override },
        nodegroups: settings.nodegroups.clone(),
        sls_dialect: sls?,
        file_dialect: files?,
    })
}
