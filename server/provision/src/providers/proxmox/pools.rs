//! Resource pools. fleetd makes one that the site lists, and deletes none, since permissions hang on them.

use std::collections::BTreeSet;

use reqwest::Method;

use super::Proxmox;
use super::config::text;
use super::observe::Located;
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::VmSpec;

impl Proxmox {
    /// Those on which the login has `Pool.Audit`.
    pub(super) async fn pools(&self) -> Result<BTreeSet<String>> {
        Ok(self.client.get_list("pools".into()).await?.iter().filter_map(|pool| text(&pool["poolid"])).collect())
    }

    /// With the pools above it, if it is one that the site lists.
    pub(super) async fn create_pool(&self, pool: &str) -> Result<()> {
        if !self.site.pools.contains(pool) || self.pools().await?.contains(pool) {
            return Ok(());
        }
        // The login may have no right to see or to make those above, so they are made only when Proxmox misses them.
        let mut missing = vec![pool];
        while let Some(&name) = missing.last() {
            let parameters = [("poolid", name.into()), ("comment", format!("fleetd:{}:pool", self.fleet))];
            match (self.client.run(Method::POST, "pools", &parameters).await, name.rsplit_once('/')) {
                (Err(Failed(reason)), Some((parent, _))) if reason.contains(&format!("parent '{parent}' of pool")) => {
                    missing.push(parent);
                    continue;
                }
                // Another VM's step has got there first.
                (Err(Failed(reason)), _) if reason.contains(&format!("pool '{name}' already exists")) => {}
                (outcome, _) => outcome?,
            }
            missing.pop();
        }
        Ok(())
    }

    pub(super) async fn join_pool(&self, located: &Located, wanted: &VmSpec) -> Result<()> {
        let Some(pool) = wanted.pool.as_ref().filter(|_| wanted.pool != located.pool) else { return Ok(()) };
        self.create_pool(pool).await?;
        let parameters = [("poolid", pool.clone()), ("vms", located.vmid.to_string()), ("allow-move", "1".into())];
        match self.client.run(Method::PUT, "pools", &parameters).await {
            Err(Failed(reason)) if reason.contains("already a pool member") => Ok(()),
            outcome => outcome,
        }
    }
}
