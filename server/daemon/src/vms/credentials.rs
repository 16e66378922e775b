//! Only an admin changes where the sites' credentials and the notifications go, who can open the secrets, and what
//! containers reach of their nodes. An operator's working copy must leave that as it is.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::digest::Digest;

use super::{Sites, node_access};
use crate::api::{Caller, Role};
use crate::error::{Error, Result};
use crate::revisions::Revision;

impl Sites {
    pub async fn guard_credentials(&self, caller: &Caller, snapshot: Option<Digest>) -> Result<()> {
        let Some(snapshot) = snapshot.filter(|_| caller.role < Role::Admin) else { return Ok(()) };
        let working_copy = self.revisions.open(snapshot).await?;
        let published = self.revisions.open_newest().await?;
        let refuse = |what: String| {
            Error::forbidden(
                format!("{what}, and that takes an admin"),
                "pull the published files, or have an admin publish these",
            )
        };
        let [asked, approved] = [&working_copy, &published].map(|revision| destinations(revision));
        if let Some(name) = first_difference(&asked, &approved) {
            return Err(match working_copy.fleet.sites.get(name).and_then(|site| site.mistake()) {
                Some(mistake) => mistake.clone().into(),
                None => refuse(format!(
                    "this directory adds or removes the site {name}, or changes its address or credential"
                )),
            });
        }
        if let Some(name) =
            first_difference(&working_copy.destination_fingerprints(), &published.destination_fingerprints())
        {
            return Err(refuse(format!("this directory adds, removes or changes `notify.{name}`, or a secret of it")));
        }
        if let Some((id, access)) = node_access::first_new(&working_copy.fleet, &published.fleet) {
            return Err(refuse(format!("this directory gives the container {id} {access}")));
        }
        // They get the next rekey's secrets, and the backups.
        let own = self.revisions.snapshots.secrets_key().recipients();
        let others = |revision: &Revision| {
            let all: BTreeSet<String> =
                revision.secrets.recipients.iter().filter(|key| !own.contains(key)).cloned().collect();
            (all, revision.secrets.operators(&own))
        };
        if others(&working_copy) != others(&published) {
            return Err(refuse("this directory changes the recipients in secrets.yaml".into()));
        }
        match working_copy.vault.leaks_credential_of(&published.vault) {
            Some(name) => {
                Err(refuse(format!("the secret `{name}` would give away a site's credential or one of `notify:`")))
            }
            None => Ok(()),
        }
    }
}

fn first_difference<'a, T: PartialEq>(
    one: &BTreeMap<&'a String, T>,
    other: &BTreeMap<&'a String, T>,
) -> Option<&'a String> {
    one.keys().chain(other.keys()).copied().find(|name| one.get(name) != other.get(name))
}

/// For each site, all that decides who sees its credential, and where the server's SSH key is used.
fn destinations(revision: &Revision) -> BTreeMap<&String, String> {
    let secrets = |name: &str| revision.vault.credential(name);
    revision.fleet.sites.iter().map(|(name, site)| (name, site.destination(&*revision.tree, &secrets))).collect()
}
