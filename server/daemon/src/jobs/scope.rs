//! The jobs that a caller sees: those that have reached a machine in their scope, with only those machines' results.

use fleetd_shared::job::JobId;
use fleetd_shared::names::NodeId;

use super::Jobs;
use crate::api::{Caller, JobDetails, JobInfo, JobQuery};
use crate::error::{Error, Result};
use crate::viewers::HasContent;

impl Jobs {
    /// The oldest first.
    pub async fn list_for(&self, query: &JobQuery, caller: &Caller) -> Result<Vec<JobInfo>> {
        query.machine.iter().try_for_each(|id| self.registry.require_in_scope(caller.scope(), id))?;
        let mut jobs = self.list(query).await?;
        if caller.scope.is_some() && query.machine.is_none() {
            let mut seen = Vec::new();
            for job in jobs {
                let machines = match job.cause.is_own() {
                    true => job.target.parse().into_iter().collect(),
                    false => self.machines_of(&job.id).await.unwrap_or_default(),
                };
                if machines.iter().any(|id| self.registry.is_in_scope(caller.scope(), id)) {
                    seen.push(job);
                }
            }
            jobs = seen;
        }
        Ok(jobs.seen_by(caller.role))
    }

    pub async fn details_for(&self, id: &JobId, machine: Option<&NodeId>, caller: &Caller) -> Result<JobDetails> {
        let mut details = self.details(id, machine).await?;
        details.results.retain(|machine, _| self.registry.is_in_scope(caller.scope(), machine));
        if details.results.is_empty() && caller.scope.is_some() {
            return Err(Error::not_found(format!("job {id} is outside your scope"), "see `fleetd jobs list`"));
        }
        Ok(details.seen_by(caller.role))
    }

    pub async fn machines_of(&self, id: &JobId) -> Result<Vec<NodeId>> {
        Ok(self.details(id, None).await?.results.into_keys().collect())
    }
}
