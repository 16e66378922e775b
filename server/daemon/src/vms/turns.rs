//! One operator at a time on each site.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;

use fleetd_shared::sync::lock;

use crate::error::{Error, Result};
use crate::server::Server;

/// Who has each site, from their last look at it until their intentions are recorded.
#[derive(Default)]
pub(super) struct Turns(Mutex<HashMap<String, String>>);

pub(crate) struct Turn<'a> {
    turns: &'a Turns,
    sites: BTreeSet<String>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        lock(&self.turns.0).retain(|site, _| !self.sites.contains(site));
    }
}

/// A site stays its operator's while their operations run. They may come back to it, as after Ctrl-C.
pub(crate) fn take<'a>(server: &'a Server, sites: BTreeSet<String>, author: &str) -> Result<Turn<'a>> {
    let (turns, records) = (&server.operator.turns, server.vms.all());
    let mut held = lock(&turns.0);
    let working = records
        .iter()
        .filter(|(_, record)| record.is_busy())
        .filter_map(|(_, record)| Some((&record.vm.spec.site, record.under_way()?)));
    let others = working.filter(|(_, progress)| progress.author != author);
    let mut holders = held.iter().chain(others.map(|(site, progress)| (site, &progress.author)));
    if let Some((site, holder)) = holders.find(|(site, _)| sites.contains(*site)) {
        return Err(Error::Conflict(format!(
            "{holder} is applying to the site {site}; try again once `fleetd status` shows that done, or choose another with --site"
        )));
    }
    held.extend(sites.iter().map(|site| (site.clone(), author.to_owned())));
    Ok(Turn { turns, sites })
}
