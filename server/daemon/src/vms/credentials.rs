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
        let sites = differences(&destinations(&working_copy), &destinations(&published));
        if let Some(mistake) = sites.iter().find_map(|name| working_copy.fleet.sites.get(*name)?.mistake()) {
            return Err(mistake.clone().into());
        }
        // All are named, because an admin may approve a commit by this list.
        let mut found: Vec<String> = sites.into_iter().map(|name| site_change(&working_copy, name)).collect();
        for name in differences(&working_copy.destination_fingerprints(), &published.destination_fingerprints()) {
            found.push(format!("this directory adds, removes or changes `notify.{name}`, or a secret of it"));
        }
        for (id, access) in node_access::all_new(&working_copy.fleet, &published.fleet) {
            found.push(format!("this directory gives the container {id} {access}"));
        }
        found.extend(self.recipients_change(&working_copy, &published));
        if let Some(name) = working_copy.vault.leaks_credential_of(&published.vault) {
            found.push(format!("the secret `{name}` would give away a site's credential or one of `notify:`"));
        }
        if found.is_empty() {
            return Ok(());
        }
        Err(Error::forbidden(
            format!("{}, and that takes an admin", found.join(", and ")),
            "pull the published files, or have an admin publish these",
        ))
    }

    /// They get the next rekey's secrets, and the backups.
    fn recipients_change(&self, working_copy: &Revision, published: &Revision) -> Option<String> {
        let own = self.revisions.snapshots.secrets_key().recipients();
        let others = |revision: &Revision| {
            let all: BTreeSet<String> =
                revision.secrets.recipients.iter().filter(|key| !own.contains(key)).cloned().collect();
            (all, revision.secrets.operators(&own))
        };
        let (new, old) = (others(working_copy), others(published));
        let added: String = new.0.difference(&old.0).map(|key| format!(" (it adds {key})")).collect();
        (new != old).then(|| format!("this directory changes the recipients in secrets.yaml{added}"))
    }
}

fn site_change(working_copy: &Revision, name: &str) -> String {
    let address = working_copy.fleet.sites.get(name).and_then(|site| site.address());
    let address = address.map(|address| format!(" (its address is to be {address})")).unwrap_or_default();
    format!("this directory adds or removes the site {name}, or changes its address or credential{address}")
}

fn differences<'a, T: PartialEq>(
    one: &BTreeMap<&'a String, T>,
    other: &BTreeMap<&'a String, T>,
) -> BTreeSet<&'a String> {
    one.keys().chain(other.keys()).copied().filter(|name| one.get(name) != other.get(name)).collect()
}

/// For each site, all that decides who sees its credential, and where the server's SSH key is used.
fn destinations(revision: &Revision) -> BTreeMap<&String, String> {
    let secrets = |name: &str| revision.vault.credential(name);
    revision.fleet.sites.iter().map(|(name, site)| (name, site.destination(&*revision.tree, &secrets))).collect()
}
