//! One operator at a time on each site.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use fleetd_shared::sync::lock;
use fleetd_store::Held;

use crate::error::{Error, Result};
use crate::server::Server;

/// The database hears a moment later that a turn has ended.
const HANDOVER: Duration = Duration::from_secs(2);

/// Who has each site, from their last look at it until their intentions are recorded.
#[derive(Default)]
pub(super) struct Turns(Mutex<HashMap<String, String>>);

pub(crate) struct Turn<'a> {
    turns: &'a Turns,
    sites: BTreeSet<String>,
    among_servers: Vec<Held>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        lock(&self.turns.0).retain(|site, _| !self.sites.contains(site));
    }
}

/// A site stays its operator's while their operations run. They may come back to it, as after Ctrl-C.
pub(crate) async fn take<'a>(server: &'a Server, sites: BTreeSet<String>, author: &str) -> Result<Turn<'a>> {
    let mut turn = server.operator.turns.take_here(sites, author)?;
    for site in &turn.sites {
        let held = server.cluster.lock(&format!("site {site}"), HANDOVER).await?;
        turn.among_servers.push(held.ok_or_else(|| taken(site, "someone on another server"))?);
    }
    server.catch_up().await?;
    let records = server.vms.all();
    let working = records.iter().filter(|(_, record)| record.is_busy());
    let mut working = working.filter_map(|(_, record)| Some((&record.vm.spec.site, &record.under_way()?.author)));
    match working.find(|(site, holder)| turn.sites.contains(*site) && *holder != author) {
        Some((site, holder)) => Err(taken(site, holder)),
        None => Ok(turn),
    }
}

impl Turns {
    fn take_here(&self, sites: BTreeSet<String>, author: &str) -> Result<Turn<'_>> {
        let mut held = lock(&self.0);
        if let Some((site, holder)) = held.iter().find(|(site, _)| sites.contains(*site)) {
            return Err(taken(site, holder));
        }
        held.extend(sites.iter().map(|site| (site.clone(), author.to_owned())));
        Ok(Turn { turns: self, sites, among_servers: Vec::new() })
    }
}

fn taken(site: &str, holder: &str) -> Error {
    Error::Conflict(format!(
        "{holder} is applying to the site {site}; try again once `fleetd status` shows that done, or choose another with --site"
    ))
}
