//! From a site's declaration to its provider.

use std::sync::Arc;

use fleetd_provision::providers::{Provider, SiteContext};
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::text::did_you_mean;

use crate::api::{Caller, SiteQuery};
use crate::error::{Error, Result};
use crate::revision::Revision;
use crate::server::Server;

/// The site as the newest revision in use has it.
pub(super) fn current(server: &Server, site: &str) -> Result<(Arc<Revision>, Arc<dyn Provider>), String> {
    let revision = server.revisions.with_site(site).ok_or_else(|| format!("no revision declares the site {site}"))?;
    let provider = provider(server, &revision, site).map_err(|mistake| mistake.one_line())?;
    Ok((revision, provider))
}

pub(super) async fn revision_for(server: &Server, query: &SiteQuery, caller: &Caller) -> Result<Option<Arc<Revision>>> {
    super::credentials::guard(server, caller, query.snapshot).await?;
    let revision = match query.snapshot {
        Some(snapshot) => Some(server.revisions.open(snapshot).await?),
        None => server.revisions.for_fleet(),
    };
    match revision.as_ref().zip(query.site.as_ref()) {
        Some((revision, site)) if !revision.fleet.sites.contains_key(site) => Err(Error::Invalid(format!(
            "there is no site `{site}`; {}",
            did_you_mean(site, revision.fleet.sites.keys())
        ))),
        _ => Ok(revision),
    }
}

pub(super) fn provider(server: &Server, revision: &Revision, site: &str) -> Result<Arc<dyn Provider>, Diagnostic> {
    revision.fleet.sites[site].connect(&SiteContext {
        fleet_id: &server.fleet_id,
        ssh_key: &server.ssh_key,
        data_dir: &server.config.data_dir,
        tree: &*revision.tree,
        secrets: &|name| revision.vault.credential(name),
        dev_machines: server.local.clone().map(|machines| machines as Arc<dyn Provider>),
    })
}
