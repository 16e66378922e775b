//! Shutting down and starting any guest, and taking it out of HA's hands meanwhile.

use std::time::Duration;

use fleetd_shared::units::show_duration;
use reqwest::Method;

use super::super::Proxmox;
use super::super::client::escape;
use super::super::config::text;
use super::super::ha::{self, RESOURCES};
use super::super::listing::kind_of;
use super::super::observe::{Located, name_key};
use super::super::status::{HA_TIME, HaState};
use super::super::tasks::Poll;
use crate::node::GuestRef;
use crate::providers::ProviderError::{Failed, Transient};
use crate::providers::{GuestId, Result};
use crate::vm::GuestKind;

pub(super) fn identify(located: &Located) -> GuestRef {
    let (config, is_container) = (&located.in_force, located.kind == GuestKind::Container);
    let name = config.get(name_key(located.kind)).unwrap_or_default();
    GuestRef { id: GuestId(located.vmid), name: name.into(), is_container, uuid: config.uuid() }
}

pub(super) fn sid_of(guest: &GuestRef) -> String {
    ha::sid_of(guest.kind(), guest.id.0)
}

impl Proxmox {
    /// `None` if it is gone. A guest that has no uuid is known by its name.
    pub(super) async fn locate(&self, guest: &GuestRef) -> Result<Option<Located>> {
        let (GuestId(vmid), listing) = (guest.id, self.listing().await?);
        let Some(entry) = listing.guests.get(&vmid) else {
            return match self.is_free(vmid).await? {
                true => Ok(None),
                false => {
                    Err(Transient(format!("{guest} exists, but the token cannot see it; grant it VM.Audit there")))
                }
            };
        };
        let located = self.read_guest(&text(&entry["node"]).unwrap_or_default(), vmid, kind_of(entry), None).await?;
        let found = identify(&located);
        let is_same = found == *guest || (guest.uuid.is_some() && found.uuid == guest.uuid);
        Ok(is_same.then_some(located))
    }

    pub(super) async fn shut_down_any(&self, guest: &GuestRef, time: Duration) -> Result<()> {
        let Some(located) = self.locate(guest).await? else { return Ok(()) };
        self.await_earlier_shutdown(&located).await?;
        let status = self.status(&located).await?;
        if status.ha != HaState::Unmanaged {
            return Err(Failed("HA manages it, and would cut its power; try again".into()));
        }
        if !status.is_running || self.ask_to_shut_down(&located, time).await? {
            return Ok(());
        }
        Err(Failed(format!(
            "it did not shut down within {}, and is still running; stop it in Proxmox, or give it a longer shutdown \
             timeout under Options > Start/Shutdown order",
            show_duration(time)
        )))
    }

    pub(super) async fn start_any(&self, guest: &GuestRef) -> Result<()> {
        let Some(located) = self.locate(guest).await? else { return Ok(()) };
        self.await_earlier_shutdown(&located).await?;
        if self.is_running(&located).await? { Ok(()) } else { self.start(&located).await }
    }

    /// It leaves alone a resource that someone has given any other state than `from`.
    pub(super) async fn change_ha_state(&self, guest: &GuestRef, from: &str, to: &str) -> Result<()> {
        let (sid, resources) = (sid_of(guest), self.client.get_list(RESOURCES.into()).await?);
        let Some(resource) = resources.iter().find(|resource| resource["sid"] == sid) else { return Ok(()) };
        let state = resource["state"].as_str().filter(|state| *state != "enabled").unwrap_or("started");
        if state != from {
            return Ok(());
        }
        self.client.run(Method::PUT, &format!("{RESOURCES}/{}", escape(&sid)), &[("state", to.into())]).await
    }

    /// Until the manager has dropped the guest, its node would start it again.
    pub(super) async fn await_release_by_ha(&self, guest: &GuestRef) -> Result<()> {
        let mut poll = Poll::lasting(format!("HA's hold on {guest}"), HA_TIME);
        while !self.ha_manager().await?["manager_status"]["service_status"][sid_of(guest)].is_null() {
            poll.pause().await?;
        }
        Ok(())
    }
}
