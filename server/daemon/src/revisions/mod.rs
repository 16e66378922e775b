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

use fleetd_provision::fleet::{Fleet, Machine, PillarSettings, Settings};
use fleetd_provision::providers::GuestId;
use fleetd_provision::vm::Vm;
use fleetd_shared::JsonMap;
use fleetd_shared::address::DEFAULT_PORT;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use fleetd_shared::tree::Tree;
use fleetd_sls::{Compiler, Dialect, Occasion, Options, PillarRules, Secrets, SlsName, Subject};
use serde_json::json;

pub(crate) use self::history::Revisions;
pub(crate) use self::loaded::Loaded;
pub(crate) use self::placement::{Placement, Slot};
use crate::api::{Outcome, Scope, ScopeLimit};
use crate::secrets::{SECRETS_FILE, SecretsFile, SecretsKey, Vault};

/// All that compiling and planning read, from one state of the fleet directory.
#[derive(Clone)]
pub struct Revision {
    /// `None` for a directory that the server has not stored.
    pub snapshot: Option<Digest>,
    /// Set for files from someone who has a scope.
    pub scope: Option<Scope>,
    pub tree: Arc<dyn Tree>,
    pub fleet: Arc<Fleet>,
    pub secrets: SecretsFile,
    pub vault: Arc<Vault>,
    pub compiler: Arc<Compiler>,
}

impl Revision {
    /// Without a key, secrets are placeholders.
    pub fn load(tree: Arc<dyn Tree>, key: Option<&SecretsKey>) -> Result<Self, Vec<Diagnostic>> {
        Self::load_with(tree, None, |secrets, credentials| Vault::open(secrets, key, credentials))
    }

    /// `vault` also gets the names of the secrets that are credentials.
    fn load_with(
        tree: Arc<dyn Tree>,
        limit: Option<ScopeLimit>,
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
        let vault = vault(&secrets, credentials.collect());
        let (vault, scope) = match limit {
            Some(limit) => (Arc::new(vault.limited_to(limit.secrets)), Some(limit.scope)),
            None => (Arc::new(vault), None),
        };
        let options = options(&fleet.settings).map_err(|mistake| vec![mistake])?;
        let compiler = Arc::new(Compiler::new(tree.clone(), vault.clone(), options));
        Ok(Self { snapshot: None, scope, tree, fleet: Arc::new(fleet), secrets, vault, compiler })
    }

    /// The same files, which read only that scope's part of the mine.
    pub(crate) fn read_by(&self, scope: &Scope) -> Arc<Self> {
        Arc::new(Self { scope: Some(scope.clone()), ..self.clone() })
    }

    pub(crate) fn compiler_with(&self, secrets: Arc<dyn Secrets>) -> Compiler {
        let options = options(&self.fleet.settings).expect("loading has read them");
        Compiler::new(self.tree.clone(), secrets, options)
    }

    /// The machines that it declares and may reach. With a scope, it declares others too.
    pub(crate) fn own_machines(&self) -> impl Iterator<Item = (&NodeId, &Machine)> {
        let machines = self.fleet.machines.iter();
        machines.filter(|(_, machine)| self.scope.as_ref().is_none_or(|scope| scope.has(machine, None)))
    }

    /// A scope gives the same files another digest.
    pub(crate) fn has_same_files(&self, other: &Self) -> bool {
        if self.snapshot == other.snapshot || self.scope == other.scope {
            return self.snapshot == other.snapshot;
        }
        let (paths, [own, other]) = (self.tree.paths(""), [&self.tree, &other.tree]);
        paths == other.paths("") && paths.iter().all(|path| own.content(path).ok() == other.content(path).ok())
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

    /// Hides this revision's secrets from someone who has them all. A server uses `Registry::mask`.
    pub fn mask(&self, outcome: &mut Outcome) {
        outcome.mask(&self.vault);
        outcome.mask(&self.vault.with_starts());
    }
}

impl Outcome {
    pub(crate) fn mask(&mut self, vault: &Vault) {
        match self {
            Self::Value { value, .. } => vault.mask_value(value),
            Self::Mistakes(mistakes) => vault.mask_diagnostics(mistakes),
            Self::Error(text) | Self::NoAnswer(text) | Self::Skipped(text) => vault.mask(text),
            Self::States(results) => {
                for result in results {
                    let texts = [&mut result.id, &mut result.name, &mut result.comment];
                    texts.into_iter().chain(&mut result.warnings).for_each(|text| vault.mask(text));
                    vault.mask_map(&mut result.changes);
                }
            }
        }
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
