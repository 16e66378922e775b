//! Keys and enrolment tokens: decisions are stored first, and then the links are told.

mod alias;
mod enrolment;
mod succession;

use std::sync::Arc;
use std::time::Duration;

use fleetd_provision::first_boot::Invitation;
use fleetd_shared::address::HostPort;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::secret::Secret;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;

pub(crate) use self::alias::{Alias, known_as, rename};
use self::enrolment::Token;
pub(crate) use self::enrolment::{Enrolment, Knock};
pub(crate) use self::succession::{await_successor, name_successor};
use crate::api::{Action, Caller, JoinRequest, Joining, KeyAction, KeyChange, KeyChanged, KeyInfo, KeyState};
use crate::error::{Error, Result};
use crate::server::Server;

/// Changes one id's record. What the server knows of a machine does not outlast the key that told it.
async fn update<T>(server: &Server, id: &NodeId, mut change: impl FnMut(&mut Enrolment) -> T) -> Result<T> {
    let (outcome, is_accepted) = (server.keys.update(id, |slot| {
        let mut enrolment = slot.take().unwrap_or_default();
        let outcome = (change(&mut enrolment), enrolment.is_accepted());
        *slot = Some(enrolment).filter(|enrolment| *enrolment != Enrolment::default());
        outcome
    }))
    .await?;
    server.links.review(id, server.keys.get(id).as_deref());
    if !is_accepted {
        server.runs.remove(id).await?;
        server.mine.remove(id).await?;
        server.facts.remove(id).await?;
    }
    Ok(outcome)
}

/// `None` if there is no room for the key.
pub(crate) async fn knock(server: &Server, id: &NodeId, knock: Knock) -> Result<Option<KeyState>> {
    if let Some(state) = update(server, id, |enrolment| enrolment.knock(knock, false)).await? {
        return Ok(Some(state));
    }
    let _turn = server.admitting_stranger.lock().await;
    let strangers =
        server.keys.all().iter().flat_map(|(_, enrolment)| &enrolment.keys).filter(|key| key.is_stranger()).count();
    update(server, id, |enrolment| enrolment.knock(knock, strangers < limits::UNPROVEN_KEYS)).await
}

fn is_declared_vm(server: &Server, id: &NodeId) -> bool {
    let declares_it = |revision: Arc<crate::revision::Revision>| {
        revision.fleet.machines.get(id).is_some_and(|machine| machine.vm.is_some())
    };
    server.vms.get(id).is_some() || server.revisions.of(id).is_some_and(|assigned| declares_it(assigned.revision))
}

pub(crate) fn list(server: &Server) -> Vec<KeyInfo> {
    let describe = |id: &NodeId| match server.vms.get(id) {
        None => "the machine that `fleetd join` invited".into(),
        Some(record) => match (record.vm.guest_id, &record.vm.node) {
            (Some(guest_id), Some(node)) => format!("VM {guest_id} on {node}, site {}", record.vm.spec.site),
            _ => format!("the machine that was made on the site {}", record.vm.spec.site),
        },
    };
    let all = server.keys.all();
    let keys = all.iter().flat_map(|(id, enrolment)| enrolment.keys.iter().map(move |key| (id, key)));
    let info = keys.map(|(id, key)| KeyInfo {
        id: id.clone(),
        fingerprint: key.fingerprint,
        state: key.state,
        proof: key.proven.then(|| describe(id)),
        needs_fingerprint: !key.proven && key.state != KeyState::Accepted && is_declared_vm(server, id),
        from: key.from,
        first_seen: key.first_seen,
    });
    info.collect()
}

pub(crate) async fn change(
    server: &Server,
    KeyChange { action, keys, vouched }: KeyChange,
    caller: &Caller,
) -> Vec<KeyChanged> {
    let changes = keys.into_iter().map(|(id, fingerprint)| async move {
        let needs_proof = !vouched && is_declared_vm(server, &id);
        let decide = |enrolment: &mut Enrolment| {
            enrolment.change(action, fingerprint, needs_proof).inspect(|()| enrolment.has_heir = false)
        };
        let changed = update(server, &id, decide).await;
        let error = changed.map_or_else(|error| Some(error.to_string()), |refusal| refusal.err().map(String::from));
        if error.is_none() {
            server.audit.record(caller, audited(action), &id, format!("the key {fingerprint}")).await;
        }
        KeyChanged { id, error }
    });
    stream::iter(changes).buffered(limits::FAN_OUT).collect().await
}

fn audited(action: KeyAction) -> Action {
    match action {
        KeyAction::Accept => Action::Accept,
        KeyAction::Reject => Action::Reject,
        KeyAction::Revoke => Action::Revoke,
        KeyAction::Delete => Action::Delete,
    }
}

async fn invitation(server: &Server, id: &NodeId, servers: &[HostPort]) -> Invitation {
    Invitation {
        id: id.clone(),
        servers: servers.iter().map(|address| address.or_port(server.config.listen.port())).collect(),
        server_key: server.keyring.keys().current(),
        token: Secret::generate(),
        agents: server.agent_binaries.promise().await,
    }
}

/// Invites an existing machine. The operator has named it, so its token alone admits it.
pub(crate) async fn join(
    server: &Server,
    JoinRequest { id, address }: JoinRequest,
    caller: &Caller,
) -> Result<Joining> {
    let published = server
        .revisions
        .for_fleet()
        .map(|revision| revision.fleet.settings.servers.clone())
        .filter(|servers| !servers.is_empty());
    let bound =
        Some(server.config.listen).filter(|listen| !listen.ip().is_unspecified()).map(|listen| vec![listen.into()]);
    let servers = address.map(|address| vec![address]).or(published).or(bound).ok_or_else(|| {
        Error::Invalid(
            "the server does not know its own address; pass --address, or publish a fleet.yaml that has `fleet.server`"
                .into(),
        )
    })?;
    let invitation = invitation(server, &id, &servers).await;
    let expires = Timestamp::now() + limits::TOKEN_LIFE;
    let invite = |enrolment: &mut Enrolment| {
        let is_free = enrolment.keys.iter().all(|key| matches!(key.state, KeyState::Pending | KeyState::Denied));
        is_free.then(|| {
            enrolment.token =
                Some(Token { digest: invitation.token.digest(), expires: Some(expires), auto_accept: true })
        })
    };
    update(server, &id, invite)
        .await?
        .ok_or_else(|| Error::Conflict(format!("{id} already has a key; run `fleetd-key delete {id}` first")))?;
    server.audit.record(caller, Action::Join, &id, "").await;
    let command = (!invitation.agents.is_empty()).then(|| invitation.join_command());
    let Invitation { id, servers, server_key, token, .. } = invitation;
    Ok(Joining { id, servers, server_key, token, expires, command })
}

/// Invites a VM that is about to be made, in place of any earlier machine of that name.
pub(crate) async fn invite_vm(
    server: &Server,
    id: &NodeId,
    servers: &[HostPort],
    auto_accept: bool,
) -> Result<Invitation> {
    let invitation = invitation(server, id, servers).await;
    let invite = |enrolment: &mut Enrolment| {
        enrolment.retire();
        enrolment.token = Some(Token { digest: invitation.token.digest(), expires: None, auto_accept });
    };
    update(server, id, invite).await.map(|()| invitation)
}

/// A token's life starts at power-on.
pub(crate) async fn start_token(server: &Server, id: &NodeId, life: Duration) -> Result<()> {
    let expires = Timestamp::now() + life;
    update(server, id, |enrolment| enrolment.token.iter_mut().for_each(|token| token.expires = Some(expires))).await
}

pub(crate) async fn retire(server: &Server, id: &NodeId) -> Result<()> {
    update(server, id, Enrolment::retire).await
}

pub(crate) async fn forget(server: &Server, id: &NodeId) -> Result<()> {
    server.maintenance.remove(id).await?;
    server.playbooks.remove(id).await?;
    update(server, id, |enrolment| *enrolment = Enrolment::default()).await
}
