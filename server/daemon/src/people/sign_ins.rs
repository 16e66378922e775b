//! The records of who is signed in. Only the digests of their secrets are kept.

use std::cmp::Reverse;
use std::sync::Arc;

use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::secret::Secret;
use fleetd_store::{Record, Store, StoreError, Table};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::attempt::Attempt;
use super::claims::Person;
use crate::error::{Error, Result};

/// What a secret is good for.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Cookie,
    Bearer,
    /// It can only be exchanged, once, by whoever knows the secret behind this digest.
    Code(Digest),
}

/// It holds groups and no role, so that a change to the roles of groups reaches those who are signed in.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SignIn {
    pub(super) person: Person,
    pub(super) kind: Kind,
    pub(super) via: String,
    pub(super) created: Timestamp,
    pub(super) expires: Timestamp,
}

impl Record for SignIn {
    /// The digest of its secret.
    type Key = Digest;
    const TABLE: &'static str = "sign_ins";
}

impl SignIn {
    /// For a store that has gone back in time: any of them may have been ended since.
    pub async fn end_all(store: &Store) -> Result<(), StoreError> {
        let table = Table::<Self>::load(store).await?;
        for (digest, _) in table.all() {
            table.remove(&digest).await?;
        }
        Ok(())
    }
}

/// Only someone who has a role leaves one of these.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct UsedAttempt {
    person: Digest,
    kept_until: Timestamp,
}

impl Record for UsedAttempt {
    /// Its state.
    type Key = Digest;
    const TABLE: &'static str = "used_sign_in_attempts";
}

pub(super) struct SignIns {
    current: Table<SignIn>,
    used: Table<UsedAttempt>,
}

impl SignIns {
    pub async fn load(store: &Store) -> Result<Self> {
        Ok(Self { current: Table::load(store).await?, used: Table::load(store).await? })
    }

    /// It succeeds once for an attempt, among all servers.
    pub async fn use_up(&self, attempt: &Attempt, person: &Person) -> Result<()> {
        self.remove_expired().await?;
        let recent = self.used.all().iter().filter(|(_, used)| used.person == person.id).count();
        if recent >= limits::RECENT_SIGN_INS {
            return Err(Error::conflict(format!("you have just signed in {recent} times"), "wait a few minutes"));
        }
        let used = UsedAttempt { person: person.id, kept_until: attempt.is_over_at() };
        if self.used.update(&attempt.state(), |slot| slot.replace(used.clone())).await?.is_some() {
            return Err(Error::forbidden("that sign-in has been used already", "sign in again"));
        }
        Ok(())
    }

    /// Returns its secret, which starts with `prefix`. The person's oldest ones make room.
    pub async fn add(&self, prefix: &str, sign_in: SignIn) -> Result<Secret> {
        let mut own = self.all();
        own.retain(|(_, other)| other.person.id == sign_in.person.id);
        own.sort_by_key(|(_, other)| Reverse(other.created));
        for (digest, _) in own.iter().skip(limits::SESSIONS - 1) {
            self.current.remove(digest).await?;
        }
        let secret = Secret::new(format!("{prefix}{}", Secret::generate().expose()));
        self.current.set(&secret.digest(), sign_in).await?;
        Ok(secret)
    }

    /// It may have expired.
    pub fn get(&self, digest: &Digest) -> Option<Arc<SignIn>> {
        self.current.get(digest)
    }

    /// Those that have not expired.
    pub fn all(&self) -> Vec<(Digest, Arc<SignIn>)> {
        let now = Timestamp::now();
        self.current.all().into_iter().filter(|(_, sign_in)| now < sign_in.expires).collect()
    }

    /// Removes and returns it, if it is of this kind.
    pub async fn take(&self, digest: &Digest, kind: Kind) -> Result<Option<SignIn>> {
        Ok(self.current.update(digest, |slot| slot.take_if(|sign_in| sign_in.kind == kind)).await?)
    }

    async fn remove_expired(&self) -> Result<()> {
        let now = Timestamp::now();
        for (digest, _) in self.current.all().iter().filter(|(_, sign_in)| sign_in.expires <= now) {
            self.current.remove(digest).await?;
        }
        for (state, _) in self.used.all().iter().filter(|(_, used)| used.kept_until <= now) {
            self.used.remove(state).await?;
        }
        Ok(())
    }
}
