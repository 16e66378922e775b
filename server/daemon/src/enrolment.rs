//! Letting machines in and out. A decision about a key is stored first, and then the links are told.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fleetd_provision::first_boot::Invitation;
use fleetd_shared::address::HostPort;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::secret::Secret;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;

use crate::agent_binaries::AgentBinaries;
use crate::api::{Action, Caller, JoinRequest, Joining, KeyAction, KeyChange, KeyChanged, KeyInfo, KeyState};
use crate::audit::Audit;
use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::jobs::Jobs;
use crate::keyring::Keyring;
use crate::keys::{Enrolment, Token};
use crate::links::Links;
use crate::playbooks::Playbooks;
use crate::registry::Registry;

/// Invites machines, decides on their keys, and removes or renames all that is stored about one.
pub(crate) struct Enrolments {
    pub registry: Arc<Registry>,
    pub links: Arc<Links>,
    pub jobs: Arc<Jobs>,
    pub catalog: Arc<Catalog>,
    pub playbooks: Arc<Playbooks>,
    pub keyring: Arc<Keyring>,
    pub agent_binaries: AgentBinaries,
    pub audit: Arc<Audit>,
    pub listen: SocketAddr,
}

impl Enrolments {
    /// What the server knows of a machine does not outlast the key that told it, and its history not its last key.
    async fn update<T>(&self, id: &NodeId, change: impl FnMut(&mut Enrolment) -> T) -> Result<T> {
        let outcome = self.registry.keys.update(id, change).await?;
        self.links.review(id);
        if !self.registry.keys.is_accepted(id) {
            self.jobs.forget_state(id).await?;
            self.links.forget_facts(id).await?;
        }
        if self.registry.keys.get(id).is_none() {
            self.jobs.forget_history(id).await?;
        }
        Ok(outcome)
    }

    /// A host that takes the name of a scope's former VM must not run that scope's files.
    async fn free_name(&self, id: &NodeId) -> Result<()> {
        if self.registry.is_left_to_scope(id) {
            self.registry.revisions.place(|placement| placement.unpin(id)).await?;
        }
        Ok(())
    }

    fn is_declared_vm(&self, id: &NodeId) -> bool {
        let revision = self.registry.revisions.of_or_empty(id);
        self.registry.vms.get(id).is_some()
            || revision.fleet.machines.get(id).is_some_and(|machine| machine.vm.is_some())
    }

    pub fn list(&self, caller: &Caller) -> Vec<KeyInfo> {
        let mut all = self.registry.keys.all();
        all.retain(|(id, _)| self.registry.is_in_scope(caller.scope(), id));
        let keys = all.iter().flat_map(|(id, enrolment)| enrolment.keys.iter().map(move |key| (id, key)));
        let info = keys.map(|(id, key)| KeyInfo {
            id: id.clone(),
            fingerprint: key.fingerprint,
            state: key.state,
            proof: key.proven.then(|| self.invited_as(id)),
            needs_fingerprint: !key.proven && key.state != KeyState::Accepted && self.is_declared_vm(id),
            from: key.from,
            first_seen: key.first_seen,
        });
        info.collect()
    }

    fn invited_as(&self, id: &NodeId) -> String {
        let Some(record) = self.registry.vms.get(id) else { return "the machine that `fleetd join` invited".into() };
        match (record.vm.guest_id, &record.vm.node) {
            (Some(guest_id), Some(node)) => format!("VM {guest_id} on {node}, site {}", record.vm.spec.site),
            _ => format!("the machine that was made on the site {}", record.vm.spec.site),
        }
    }

    pub async fn change(&self, KeyChange { action, keys, vouched }: KeyChange, caller: &Caller) -> Vec<KeyChanged> {
        let changes = keys.into_iter().map(|(id, fingerprint)| async move {
            let prepared = async {
                self.registry.require_in_scope(caller.scope(), &id)?;
                self.free_name(&id).await
            };
            if let Err(refusal) = prepared.await {
                return KeyChanged { id, error: Some(refusal.to_string()) };
            }
            let needs_proof = !vouched && self.is_declared_vm(&id);
            let decide = |enrolment: &mut Enrolment| {
                enrolment.change(action, fingerprint, needs_proof).inspect(|()| enrolment.awaits_replacement = false)
            };
            let changed = self.update(&id, decide).await.and_then(|decided| decided.map_err(Error::Conflict));
            if changed.is_ok() {
                self.audit.record(caller, audited(action), &id, format!("the key {fingerprint}")).await;
            }
            KeyChanged { id, error: changed.err().map(|error| error.to_string()) }
        });
        stream::iter(changes).buffered(limits::FAN_OUT).collect().await
    }

    async fn invitation(&self, id: &NodeId, servers: &[HostPort]) -> Invitation {
        Invitation {
            id: id.clone(),
            servers: servers.iter().map(|address| address.or_port(self.listen.port())).collect(),
            server_key: self.keyring.keys().current(),
            token: Secret::generate(),
            agents: self.agent_binaries.promise().await,
        }
    }

    /// Invites an existing machine. The operator has named it, so its token alone admits it.
    pub async fn join(&self, JoinRequest { id, address }: JoinRequest, caller: &Caller) -> Result<Joining> {
        let id = self.registry.resolve_in_scope(caller.scope(), &id)?;
        self.free_name(&id).await?;
        let servers = match (address, self.registry.declared_servers()) {
            (Some(address), _) => vec![address],
            (None, declared) if !declared.is_empty() => declared,
            (None, _) if !self.listen.ip().is_unspecified() => vec![self.listen.into()],
            (None, _) => {
                let next_step = "pass --address, or publish a fleet.yaml that has `fleet.server`";
                return Err(Error::invalid("the server does not know its own address", next_step));
            }
        };
        let invitation = self.invitation(&id, &servers).await;
        let expires = Timestamp::now() + limits::TOKEN_LIFE;
        let invite = |enrolment: &mut Enrolment| {
            let is_free = enrolment.keys.iter().all(|key| matches!(key.state, KeyState::Pending | KeyState::Denied));
            if is_free {
                enrolment.token =
                    Some(Token { digest: invitation.token.digest(), expires: Some(expires), auto_accept: true });
            }
            is_free
        };
        if !self.update(&id, invite).await? {
            return Err(Error::conflict(
                format!("{id} already has a key"),
                format!("run `fleetd-key delete {id}` first"),
            ));
        }
        self.audit.record(caller, Action::Join, &id, "").await;
        let command = (!invitation.agents.is_empty()).then(|| invitation.join_command());
        let Invitation { id, servers, server_key, token, .. } = invitation;
        Ok(Joining { id, servers, server_key, token, expires, command })
    }

    /// Invites a VM that is about to be made, in place of any earlier machine of that name.
    pub async fn invite_vm(&self, id: &NodeId, declared_servers: &[HostPort], auto_accept: bool) -> Result<Invitation> {
        let own_address = [self.listen.into()];
        let servers = if declared_servers.is_empty() { &own_address } else { declared_servers };
        let invitation = self.invitation(id, servers).await;
        let invite = |enrolment: &mut Enrolment| {
            enrolment.retire();
            enrolment.token = Some(Token { digest: invitation.token.digest(), expires: None, auto_accept });
        };
        self.update(id, invite).await?;
        Ok(invitation)
    }

    /// A token's life starts at power-on.
    pub async fn start_token(&self, id: &NodeId, life: Duration) -> Result<()> {
        let expires = Timestamp::now() + life;
        self.update(id, |enrolment| enrolment.token.iter_mut().for_each(|token| token.expires = Some(expires))).await
    }

    pub async fn retire(&self, id: &NodeId) -> Result<()> {
        self.update(id, Enrolment::retire).await
    }

    pub async fn forget(&self, id: &NodeId) -> Result<()> {
        self.catalog.forget(id).await?;
        self.playbooks.forget(id).await?;
        self.update(id, |enrolment| *enrolment = Enrolment::default()).await
    }

    /// The old name goes last, so this is safe to repeat.
    pub async fn rename(&self, from: &NodeId, to: &NodeId) -> Result<()> {
        self.catalog.copy(from, to).await?;
        self.playbooks.copy(from, to).await?;
        self.registry.keys.copy(from, to).await?;
        self.links.copy_facts(from, to).await?;
        self.jobs.copy(from, to).await?;
        self.jobs.disconnect(from).await?;
        self.forget(from).await
    }
}

fn audited(action: KeyAction) -> Action {
    match action {
        KeyAction::Accept => Action::Accept,
        KeyAction::Reject => Action::Reject,
        KeyAction::Revoke => Action::Revoke,
        KeyAction::Delete => Action::Delete,
    }
}
