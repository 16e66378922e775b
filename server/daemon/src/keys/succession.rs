//! Rotation of an agent's key. The old key vouches for the new one, so nobody has to accept it.
//!
//! The old key works until the new one is first shown, so a crash on either side locks nobody out.

use std::time::Duration;

use fleetd_shared::identity::Fingerprint;
use tokio::time::timeout;

use super::{alias, update};
use crate::api::KeyState;
use crate::error::{Error, Result};
use crate::links::Link;
use crate::server::Server;

const RETURN_TIME: Duration = Duration::from_secs(60);

pub(crate) async fn name_successor(server: &Server, link: &Link, successor: Fingerprint) -> Result<()> {
    let is_known = server.keys.get(&link.id).is_some_and(|enrolment| enrolment.state_of(successor).is_some());
    if is_known || !alias::pass_on(server, link.key, successor).await? {
        return Err(Error::Conflict("the agent offered a key that is already in use".into()));
    }
    let named = update(server, &link.id, |enrolment| enrolment.name_successor(link.key, successor)).await?;
    named.ok_or_else(|| Error::Conflict("its key is no longer accepted".into()))
}

/// Whether the agent came back with the new key.
pub(crate) async fn await_successor(server: &Server, link: &Link, successor: Fingerprint) -> bool {
    let state = || server.keys.get(&link.id).and_then(|enrolment| enrolment.state_of(successor));
    let is_back = async {
        loop {
            let news = server.links.news_of(&link.id);
            if state() == Some(KeyState::Accepted) && server.reach(&link.id).is_some() {
                return;
            }
            news.await;
        }
    };
    timeout(RETURN_TIME, is_back).await.is_ok()
}
