//! One operator at a time on each site.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use fleetd_shared::sync::lock;
use fleetd_store::Held;

use super::Vms;
use crate::error::{Error, Result};

/// The database hears a moment later that a lock was freed.
const HANDOVER: Duration = Duration::from_secs(2);

/// Who has each site, from their last look at it until their intentions are recorded.
#[derive(Default)]
pub(super) struct SiteHolders(Mutex<HashMap<String, String>>);

pub(crate) struct SiteLock<'a> {
    holders: &'a SiteHolders,
    sites: BTreeSet<String>,
    among_servers: Vec<Held>,
}

impl Drop for SiteLock<'_> {
    fn drop(&mut self) {
        lock(&self.holders.0).retain(|site, _| !self.sites.contains(site));
    }
}

impl Vms {
    /// A site stays its operator's while their operations run. They may come back to it, as after Ctrl-C.
    pub async fn lock_sites<'a>(&'a self, sites: BTreeSet<String>, author: &str) -> Result<SiteLock<'a>> {
        let mut site_lock = self.site_holders.take_here(sites, author)?;
        for site in &site_lock.sites {
            let held = self.cluster.lock(&format!("site {site}"), HANDOVER).await?;
            site_lock.among_servers.push(held.ok_or_else(|| taken(site, "someone on another server"))?);
        }
        self.revisions.catch_up().await?;
        let records = self.all();
        let working = records.iter().filter(|(_, record)| record.is_busy());
        let mut working = working.filter_map(|(_, record)| Some((&record.vm.spec.site, &record.under_way()?.author)));
        match working.find(|(site, holder)| site_lock.sites.contains(*site) && *holder != author) {
            Some((site, holder)) => Err(taken(site, holder)),
            None => Ok(site_lock),
        }
    }
}

impl SiteHolders {
    fn take_here(&self, sites: BTreeSet<String>, author: &str) -> Result<SiteLock<'_>> {
        let mut held = lock(&self.0);
        if let Some((site, holder)) = held.iter().find(|(site, _)| sites.contains(*site)) {
            return Err(taken(site, holder));
        }
        held.extend(sites.iter().map(|site| (site.clone(), author.to_owned())));
        Ok(SiteLock { holders: self, sites, among_servers: Vec::new() })
    }
}

fn taken(site: &str, holder: &str) -> Error {
    Error::conflict(
        format!("{holder} is applying to the site {site}"),
        "try again once `fleetd status` shows that done, or choose another with --site",
    )
}
