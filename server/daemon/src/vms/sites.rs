//! From a site's declaration to its provider.

use std::path::PathBuf;
use std::sync::Arc;

use fleetd_provision::providers::local::Local;
use fleetd_provision::providers::{Provider, SiteContext, SshKey};
use fleetd_provision::vm::FleetId;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::text::did_you_mean;

use crate::api::{Caller, SiteQuery};
use crate::error::{Error, Result};
use crate::revisions::{Revision, Revisions};

/// All that the server needs to connect to a site, besides the site's declaration.
pub(crate) struct Sites {
    pub revisions: Arc<Revisions>,
    pub fleet_id: FleetId,
    pub ssh_key: SshKey,
    pub data_dir: PathBuf,
    /// Only `fleetd dev` has these.
    pub dev_machines: Option<Arc<Local>>,
}

impl Sites {
    /// The site as the newest revision in use has it.
    pub fn current(&self, site: &str) -> Result<(Arc<Revision>, Arc<dyn Provider>), String> {
        let revision = self.revisions.with_site(site).ok_or_else(|| format!("no revision declares the site {site}"))?;
        let provider = self.provider(&revision, site).map_err(|mistake| mistake.one_line())?;
        Ok((revision, provider))
    }

    pub async fn revision_for(&self, query: &SiteQuery, caller: &Caller) -> Result<Option<Arc<Revision>>> {
        self.guard_credentials(caller, query.snapshot).await?;
        let revision = match query.snapshot {
            Some(snapshot) => Some(self.revisions.open(snapshot).await?),
            None => self.revisions.for_fleet(),
        };
        if let Some((revision, site)) = revision.as_ref().zip(query.site.as_ref()) {
            Self::require(revision, site)?;
        }
        Ok(revision)
    }

    pub fn require(revision: &Revision, site: &str) -> Result<()> {
        if revision.fleet.sites.contains_key(site) {
            return Ok(());
        }
        Err(Error::invalid(format!("there is no site `{site}`"), did_you_mean(site, revision.fleet.sites.keys())))
    }

    pub fn provider(&self, revision: &Revision, site: &str) -> Result<Arc<dyn Provider>, Diagnostic> {
        revision.fleet.sites[site].connect(&SiteContext {
            fleet_id: &self.fleet_id,
            ssh_key: &self.ssh_key,
            data_dir: &self.data_dir,
            tree: &*revision.tree,
            secrets: &|name| revision.vault.credential(name),
            dev_machines: self.dev_machines.clone().map(|machines| machines as Arc<dyn Provider>),
        })
    }
}
