//! Backup jobs. One of this fleet's lists its VMs by id, and exists for as long as it has any.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::names::NodeId;
use reqwest::Method;
use serde_json::Value;

use super::client::escape;
use super::config::{number, text, words};
use super::properties::Properties;
use super::{Proxmox, vmid_of};
use crate::providers::Result;
use crate::vm::{BackupJob, Vm};

const JOBS: &str = "cluster/backup";

/// One of this fleet's jobs, as the cluster has it.
pub(super) struct OwnJob {
    id: String,
    pub settings: BackupJob,
    pub members: BTreeSet<u32>,
}

fn ids(list: &Value) -> BTreeSet<u32> {
    words(list).iter().filter_map(|vmid| vmid.parse().ok()).collect()
}

fn is_enabled(job: &Value) -> bool {
    number(&job["enabled"]) != Some(0)
}

fn settings(job: &Value) -> BackupJob {
    // It is an object or a property string, as the release has it.
    let counts: Vec<(String, String)> = match &job["prune-backups"] {
        Value::Object(counts) => counts.iter().filter_map(|(key, count)| Some((key.clone(), text(count)?))).collect(),
        other => {
            let written = Properties::parse(other.as_str().unwrap_or_default());
            written.pairs().map(|(key, count)| (key.into(), count.into())).collect()
        }
    };
    let period = |(key, count): (String, String)| Some((key.strip_prefix("keep-")?.to_owned(), count.parse().ok()?));
    BackupJob {
        schedule: text(&job["schedule"]).unwrap_or_default(),
        storage: text(&job["storage"]).unwrap_or_default(),
        mode: text(&job["mode"]).unwrap_or("snapshot".into()),
        keep: counts.into_iter().filter_map(period).filter(|(_, count)| *count > 0).collect(),
        is_enabled: is_enabled(job),
    }
}

/// Whether a job, anyone's, backs up the VM with this id, node and pool.
fn covers(job: &Value, vmid: u32, node: Option<String>, pool: Option<&String>) -> bool {
    let is_chosen = match (number(&job["all"]), text(&job["pool"])) {
        (Some(1), _) => !ids(&job["exclude"]).contains(&vmid),
        (_, Some(chosen)) => pool == Some(&chosen),
        (_, None) => ids(&job["vmid"]).contains(&vmid),
    };
    is_chosen && is_enabled(job) && text(&job["node"]).is_none_or(|only| Some(only) == node)
}

impl Proxmox {
    fn job_mark(&self, name: &str) -> String {
        format!("fleetd:{}:backup:{name}", self.fleet)
    }

    /// By their names in the fleet file.
    pub(super) async fn own_jobs(&self) -> Result<BTreeMap<String, OwnJob>> {
        let prefix = self.job_mark("");
        let own = |job: &Value| {
            let comment = text(&job["comment"])?;
            let name = comment.split_whitespace().find_map(|word| word.strip_prefix(&prefix))?;
            Some((
                name.to_owned(),
                OwnJob { id: text(&job["id"])?, settings: settings(job), members: ids(&job["vmid"]) },
            ))
        };
        Ok(self.client.get_list(JOBS.into()).await?.iter().filter_map(own).collect())
    }

    /// Proxmox cannot refuse a write that rests on an old list of members, so the server does this and the next for one
    /// VM at a time.
    pub(super) async fn join_backups(&self, vm: &Vm, wanted: &BTreeMap<String, BackupJob>) -> Result<()> {
        let (present, vmid) = (self.own_jobs().await?, vmid_of(vm.guest_id));
        for (name, settings) in wanted {
            match present.get(name) {
                Some(job) if job.members.contains(&vmid) && job.settings == *settings => {}
                Some(job) => self.update_job(job, &job.members | &[vmid].into(), Some(settings)).await?,
                None => self.create_job(name, settings, vmid).await?,
            }
        }
        Ok(())
    }

    pub(super) async fn leave_backups(&self, vm: &Vm, names: &BTreeSet<String>) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        let (present, vmid) = (self.own_jobs().await?, vmid_of(vm.guest_id));
        for job in names.iter().filter_map(|name| present.get(name)).filter(|job| job.members.contains(&vmid)) {
            self.update_job(job, &job.members - &[vmid].into(), None).await?;
        }
        Ok(())
    }

    async fn create_job(&self, name: &str, settings: &BackupJob, vmid: u32) -> Result<()> {
        let mut parameters = parameters(settings);
        parameters.extend([
            ("id", format!("fleetd-{:.8}-{name}", self.fleet.to_string())),
            ("comment", self.job_mark(name)),
            ("vmid", vmid.to_string()),
            // What Proxmox's own form offers. Its API would neither compress a backup nor label it.
            ("compress", "zstd".into()),
            ("notes-template", "{{guestname}}".into()),
        ]);
        self.client.run(Method::POST, JOBS, &parameters).await
    }

    /// Proxmox has no job without a VM. Its backups stay.
    async fn update_job(&self, job: &OwnJob, members: BTreeSet<u32>, settings: Option<&BackupJob>) -> Result<()> {
        let path = format!("{JOBS}/{}", escape(&job.id));
        if members.is_empty() {
            return self.client.run(Method::DELETE, &path, &[]).await;
        }
        let mut parameters = settings.map(parameters).unwrap_or_default();
        parameters.push(("vmid", members.iter().map(u32::to_string).collect::<Vec<_>>().join(",")));
        if settings.is_some_and(|settings| settings.keep.is_empty()) && !job.settings.keep.is_empty() {
            parameters.push(("delete", "prune-backups".into()));
        }
        self.client.run(Method::PUT, &path, &parameters).await
    }

    /// Proxmox's own list of these counts a job that is switched off as a backup.
    pub(super) async fn uncovered(&self, vms: &[&Vm]) -> Result<Vec<NodeId>> {
        let (jobs, listing) = (self.client.get_list(JOBS.into()).await?, self.listing().await?);
        let is_uncovered = |vm: &&&Vm| {
            let vmid = vmid_of(vm.guest_id);
            let Some(listed) = listing.guests.get(&vmid) else { return false };
            let pool = text(&listed["pool"]).or(vm.spec.pool.clone());
            !jobs.iter().any(|job| covers(job, vmid, text(&listed["node"]), pool.as_ref()))
        };
        Ok(vms.iter().filter(is_uncovered).map(|vm| vm.id.clone()).collect())
    }
}

fn parameters(job: &BackupJob) -> Vec<(&'static str, String)> {
    let mut parameters = vec![
        ("schedule", job.schedule.clone()),
        ("storage", job.storage.clone()),
        ("mode", job.mode.clone()),
        ("enabled", u8::from(job.is_enabled).to_string()),
    ];
    if !job.keep.is_empty() {
        let counts: Vec<String> = job.keep.iter().map(|(period, count)| format!("keep-{period}={count}")).collect();
        parameters.push(("prune-backups", counts.join(",")));
    }
    parameters
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_job_covers_what_it_selects_while_it_is_on() {
        for (job, is_covered) in [
            (json!({"vmid": "99,100"}), true),
            (json!({"vmid": 1000}), false),
            (json!({"vmid": "100", "enabled": 0}), false),
            (json!({"all": 1}), true),
            (json!({"all": 1, "exclude": "100"}), false),
            (json!({"all": 1, "node": "n2"}), false),
            (json!({"pool": "prod", "node": "n1"}), true),
            (json!({"pool": "lab"}), false),
        ] {
            assert_eq!(covers(&job, 100, Some("n1".into()), Some(&"prod".into())), is_covered, "{job}");
        }
    }
}
