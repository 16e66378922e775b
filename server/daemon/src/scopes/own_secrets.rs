//! The values that a scope has set itself. An encrypted value alone proves nothing, since anyone can copy production's,
//! so the server encrypts them and remembers for whom.

use std::collections::BTreeSet;

use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_store::Record;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Scopes;
use crate::api::{Caller, Scope, SealRequest, Sealed};
use crate::error::{Error, Result};
use crate::secrets::{SecretsFile, seal};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct OwnSecret {
    scope: Scope,
    time: Timestamp,
}

impl Record for OwnSecret {
    /// Of the encrypted value.
    type Key = Digest;
    const TABLE: &'static str = "scope_secrets";
}

impl Scopes {
    pub async fn seal(&self, SealRequest { value, recipients }: SealRequest, caller: &Caller) -> Result<Sealed> {
        if value.expose().len() > limits::SECRET {
            let cause = format!("the value is over the limit of {}", limits::bytes(limits::SECRET));
            return Err(Error::invalid(cause, "keep it in a file that a state fetches"));
        }
        let own_key = self.registry.revisions.snapshots.secrets_key().recipient();
        let recipients: BTreeSet<String> = recipients.into_iter().chain([own_key]).collect();
        let sealed = tokio::task::spawn_blocking(move || seal(&value, &Vec::from_iter(recipients))).await?;
        let sealed =
            sealed.map_err(|error| Error::invalid(format!("{error:#}"), "check `recipients` in secrets.yaml"))?;
        if let Some(scope) = caller.scope() {
            self.remember(&sealed, scope).await?;
        }
        Ok(Sealed { sealed })
    }

    async fn remember(&self, sealed: &str, scope: &Scope) -> Result<()> {
        let mut earlier = self.own_secrets.all();
        earlier.retain(|(_, secret)| secret.scope == *scope);
        earlier.sort_by_key(|(_, secret)| std::cmp::Reverse(secret.time));
        for (digest, _) in earlier.iter().skip(limits::SCOPE_SECRETS - 1) {
            self.own_secrets.remove(digest).await?;
        }
        let secret = OwnSecret { scope: scope.clone(), time: Timestamp::now() };
        Ok(self.own_secrets.set(&Digest::of(sealed), secret).await?)
    }

    pub(super) fn own_secrets_in(&self, file: &SecretsFile, scope: &Scope) -> BTreeSet<String> {
        let is_own =
            |sealed: &str| self.own_secrets.get(&Digest::of(sealed)).is_some_and(|it| scope.includes(&it.scope));
        file.sealed.iter().filter(|(_, sealed)| is_own(sealed)).map(|(name, _)| name.clone()).collect()
    }
}
