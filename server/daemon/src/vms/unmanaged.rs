//! What `status` and `import` ask the sites: which VMs are not ours, and which of ours no backup covers.

use std::collections::BTreeSet;
use std::time::Duration;

use fleetd_provision::plan::{Settings, Survey, UnmanagedGuest};
use fleetd_provision::providers::GuestId;
use fleetd_provision::vm::Vm;
use fleetd_shared::names::NodeId;
use futures_util::future::join_all;

use super::Vms;
use crate::api::{Caller, SiteQuery, Unmanaged, UnmanagedVm};
use crate::error::Result;
use crate::revisions::Revision;

const RIVAL: &str = "another fleetd server manages it; remove the `fleetd:` line from its description to take it over";
/// `status` must not hang on a site that is down.
const LISTING_TIME: Duration = Duration::from_secs(5);

/// A VM's id, or its name where there are no ids.
pub(crate) fn identity(guest_id: Option<GuestId>, name: Option<&String>) -> (Option<GuestId>, Option<String>) {
    (guest_id, name.filter(|_| guest_id.is_none()).cloned())
}

impl Vms {
    pub(super) fn unmanaged_in(&self, site: &str, survey: &Survey) -> Vec<UnmanagedGuest> {
        let records = self.all();
        let ours = records
            .iter()
            .filter(|(_, record)| record.vm.spec.site == site && record.holds_its_vm())
            .map(|(_, record)| &record.vm);
        let ours: BTreeSet<_> = ours.map(|vm: &Vm| identity(vm.guest_id, Some(&vm.spec.name))).collect();
        let unmanaged = survey.inventory.iter().flat_map(|inventory| &inventory.unmanaged);
        unmanaged
            .filter(|guest| !guest.is_template && !ours.contains(&identity(guest.guest_id, guest.name.as_ref())))
            .cloned()
            .collect()
    }

    /// Why a VM that seems unmanaged must not be imported. One of our own seems so after it is renamed by hand.
    pub(super) fn import_obstacle(&self, settings: &Settings) -> Option<String> {
        let mut records = self.all().into_iter();
        let own =
            records.find(|(_, record)| record.holds_its_vm() && settings.description.contains(record.vm.identity()));
        let own = own.map(|(id, _)| format!("fleetd already manages it as {id}"));
        own.or_else(|| self.sites.fleet_id.is_rival_of(&settings.description).then(|| RIVAL.into()))
    }

    pub async fn unmanaged(&self, query: SiteQuery, caller: &Caller) -> Result<Vec<Unmanaged>> {
        let Some(revision) = self.sites.revision_for(&query, caller).await? else { return Ok(Vec::new()) };
        let listing = async |site: &String| {
            let (vms, error) = match self.unmanaged_on(&revision, site, &query).await {
                Ok(vms) => (vms, None),
                Err(error) => (Vec::new(), Some(error)),
            };
            let not_backed_up = if error.is_none() { self.without_backup(&revision, site).await } else { Vec::new() };
            Unmanaged { site: site.clone(), vms, not_backed_up, error }
        };
        let is_in_scope = |site: &String| caller.scope().is_none_or(|scope| scope.sites.contains(site));
        let sites = revision.fleet.sites.keys().filter(|site| query.covers(site) && is_in_scope(site));
        Ok(join_all(sites.map(listing)).await)
    }

    /// None, if the login may not read the site's jobs.
    async fn without_backup(&self, revision: &Revision, site: &str) -> Vec<NodeId> {
        let records = self.all();
        let ours: Vec<&Vm> = records.iter().map(|(_, record)| &record.vm).filter(|vm| vm.spec.site == site).collect();
        let Some(provider) = self.sites.provider(revision, site).ok().filter(|_| !ours.is_empty()) else {
            return Vec::new();
        };
        tokio::time::timeout(LISTING_TIME, provider.without_backup(&ours))
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default()
    }

    async fn unmanaged_on(
        &self,
        revision: &Revision,
        site: &str,
        query: &SiteQuery,
    ) -> Result<Vec<UnmanagedVm>, String> {
        let provider = self.sites.provider(revision, site).map_err(|mistake| mistake.one_line())?;
        let survey = tokio::time::timeout(LISTING_TIME, provider.survey(&[], &[])).await;
        let survey =
            survey.map_err(|_| "it did not answer in time; run `fleetd doctor`")?.map_err(|error| error.to_string())?;
        let mut vms = Vec::new();
        for guest in self.unmanaged_in(site, &survey) {
            let inspected = if query.inspect.iter().any(|word| word == "*" || guest.is_called(word)) {
                Some(provider.inspect(&guest).await)
            } else {
                None
            };
            let (settings, obstacle) = match inspected {
                Some(Ok(settings)) => {
                    self.import_obstacle(&settings).map_or((Some(settings), None), |why| (None, Some(why)))
                }
                Some(Err(error)) => (None, Some(error.to_string())),
                None => (None, None),
            };
            vms.push(UnmanagedVm { guest, settings, obstacle });
        }
        Ok(vms)
    }
}
