//! Rotation of the fleet's own keys. The former key works beside the new one until nothing needs it.

use std::collections::BTreeSet;

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, counted, json_name};

use crate::api::{Action, Caller, KeyState, RotatedKey, Rotation, RotationRequest};
use crate::audit::Audit;
use crate::error::{Error, Result};
use crate::keyring::{Keyring, Keys};
use crate::links::Links;
use crate::registry::Registry;
use crate::vms::SnapshotNote;

pub(crate) async fn rotate(
    keyring: &Keyring,
    registry: &Registry,
    links: &Links,
    audit: &Audit,
    request: RotationRequest,
    caller: &Caller,
) -> Result<Rotation> {
    let RotationRequest { key, finish, force } = request;
    if finish {
        let keys = keyring.keys();
        if let Some(objection) = objection(registry, key, &keys).filter(|_| !force) {
            return Err(Error::Conflict(objection));
        }
        keyring.drop_former(key, &keys).await?;
    } else {
        keyring.add(key).await?;
    }
    links.use_current_keys();
    let keys = keyring.keys();
    let rotation = match key {
        RotatedKey::Server => Rotation {
            current: keys.current().to_string(),
            former: keys.former().iter().map(ToString::to_string).collect(),
        },
        RotatedKey::Secrets => Rotation { current: keys.secrets.recipient(), former: keys.secrets.former_recipients() },
    };
    let detail = if finish { "dropped the former keys".into() } else { format!("to {}", rotation.current) };
    audit.record(caller, Action::Rotate, format!("the {} key", json_name(key)), detail).await;
    Ok(rotation)
}

/// What would stop working without the former keys.
fn objection(registry: &Registry, key: RotatedKey, keys: &Keys) -> Option<Problem> {
    match key {
        RotatedKey::Server if keys.former().is_empty() => None,
        RotatedKey::Server => {
            if let Some(objection) = pinned_in_a_snapshot(registry, keys) {
                return Some(objection);
            }
            let behind = behind(registry, keys);
            let names = behind.iter().map(NodeId::as_str).collect::<Vec<_>>().join(", ");
            (!behind.is_empty()).then(|| {
                let (count, names) = (counted(behind.len(), "machine"), abridge(&names, 400));
                Problem::new(format!("a former key may still be pinned by {count} ({names})"))
                    .next("wait until they have linked, or pass --force and then set `server-key` in their agent.yaml")
            })
        }
        RotatedKey::Secrets => {
            let loaded = registry.revisions.loaded();
            let of_vms = registry.vms.all().into_iter().map(|(_, record)| record.vm.spec.site.clone());
            let sites = BTreeSet::from_iter(of_vms.chain(registry.revisions.site_names()));
            let with_credentials: Vec<_> = sites.iter().filter_map(|site| registry.revisions.with_site(site)).collect();
            let mut read = loaded.in_use.iter().filter(|(number, revision)| {
                loaded.is_placed(**number) || with_credentials.iter().any(|it| it.snapshot == revision.snapshot)
            });
            let (number, _) = read.find(|(_, revision)| keys.secrets.needs_former(&revision.secrets))?;
            Some(
                Problem::new(format!("revision {number} is in use, and has secrets that only a former key opens"))
                    .next("run `fleetd secret rekey`, then `fleetd apply` for every machine"),
            )
        }
    }
}

/// After a restore, its agent would trust none but that key.
fn pinned_in_a_snapshot(registry: &Registry, keys: &Keys) -> Option<Problem> {
    let is_former = |note: &SnapshotNote| note.server_key.is_some_and(|key| keys.former().contains(&key));
    registry.vms.all().iter().find_map(|(id, record)| {
        let (name, _) = record.snapshots.iter().find(|(_, note)| is_former(note))?;
        let next_step = format!("run `fleetd vm snapshot --delete {id} {name}`, or pass --force");
        Some(Problem::new(format!("the agent in the snapshot {name} of {id} pins a former key")).next(next_step))
    })
}

/// A machine that is invited or waiting has not been told of a new key.
fn behind(registry: &Registry, keys: &Keys) -> Vec<NodeId> {
    let (now, mut all) = (jiff::Timestamp::now(), registry.keys.all());
    all.retain(|(id, enrolment)| match enrolment.keys.iter().find(|key| key.state == KeyState::Accepted) {
        Some(_) => registry.facts.get(id).is_none_or(|facts| facts.pinned != Some(keys.current())),
        None => {
            enrolment.keys.iter().any(|key| key.proven && key.state == KeyState::Pending)
                || enrolment.token.as_ref().is_some_and(|token| token.expires.is_none_or(|expires| now <= expires))
        }
    });
    all.into_iter().map(|(id, _)| id).collect()
}
