//! Starts the jobs under `schedules:`. A time is recorded before its job starts, so no time is served twice.

use std::sync::Arc;
use std::time::Duration;

use fleetd_provision::fleet::Schedule;
use fleetd_store::Record;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::{CallEvent, CallRequest, Caller, Role, ScheduleInfo, ScheduleRun};
use crate::error::Result;
use crate::jobs;
use crate::server::{Server, to_the_end};

/// A time that was missed by more than this, because no server ran, is passed over.
const GRACE: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Served {
    /// A schedule whose times have changed starts afresh.
    timing: String,
    until: Timestamp,
    last: Option<ScheduleRun>,
}

impl Record for Served {
    type Key = String;
    const TABLE: &'static str = "schedules";
}

pub(crate) fn list(server: &Server) -> Vec<ScheduleInfo> {
    let Some(revision) = server.revisions.for_fleet() else { return Vec::new() };
    let info = |(name, schedule): (&String, &Schedule)| {
        let mut arguments = jobs::shown_arguments(&schedule.call);
        revision.vault.mask(&mut arguments);
        ScheduleInfo {
            name: name.clone(),
            when: schedule.timing.to_string(),
            target: schedule.target.clone(),
            function: schedule.call.function.clone(),
            arguments,
            next: schedule.timing.next_after(Timestamp::now()),
            last: server.schedules.get(name).and_then(|served| served.last.clone()),
        }
    };
    revision.fleet.schedules.iter().map(info).collect()
}

pub(crate) async fn start_due(server: &Arc<Server>) -> Result<()> {
    let Some(revision) = server.revisions.for_fleet() else { return Ok(()) };
    let declared = &revision.fleet.schedules;
    for (name, _) in server.schedules.all().iter().filter(|(name, _)| !declared.contains_key(name)) {
        server.schedules.remove(name).await?;
    }
    for (name, schedule) in declared {
        if server.schedules.update(name, |slot| claim(slot, schedule, Timestamp::now())).await? {
            let run = Some(start(server, name, schedule).await);
            server.schedules.update(name, |slot| slot.iter_mut().for_each(|served| served.last = run.clone())).await?;
        }
    }
    Ok(())
}

/// Whether a job is due.
fn claim(slot: &mut Option<Served>, schedule: &Schedule, now: Timestamp) -> bool {
    let timing = schedule.timing.to_string();
    let Some(served) = slot.as_mut().filter(|served| served.timing == timing) else {
        *slot = Some(Served { timing, until: now, last: slot.take().and_then(|served| served.last) });
        return false;
    };
    let is_due = schedule.timing.next_after(served.until.max(now - GRACE)).is_some_and(|due| due <= now);
    if is_due {
        served.until = now;
    }
    is_due
}

async fn start(server: &Arc<Server>, name: &str, schedule: &Schedule) -> ScheduleRun {
    let (time, earlier) = (Timestamp::now(), server.schedules.get(name).and_then(|it| it.last.clone()?.job));
    // A result that a dead machine owes must not hold up the others for a day.
    if let Some(earlier) = earlier.filter(|job| server.jobs.is_at_work(job)) {
        return ScheduleRun {
            time,
            error: Some(format!("passed over, as job {earlier} was still running")),
            job: Some(earlier),
        };
    }
    let request = CallRequest {
        batch: schedule.batch,
        timeout_ms: schedule.timeout.map(|timeout| timeout.as_millis() as u64),
        ..CallRequest::new(&schedule.target, schedule.call.clone())
    };
    let caller = Caller { name: format!("schedule {name}"), role: Role::Operator, via: "schedule".into() };
    match to_the_end(jobs::call(server.clone(), request, caller)).await {
        Ok(mut events) => {
            let job = if let Some(CallEvent::Started { job, .. }) = events.recv().await { job } else { None };
            ScheduleRun { time, job, error: None }
        }
        Err(error) => {
            log::warn!("the schedule {name} started no job: {error}");
            ScheduleRun { time, job: None, error: Some(error.to_string()) }
        }
    }
}

#[cfg(test)]
mod tests {
    use fleetd_provision::fleet::Fleet;
    use fleetd_shared::tree::MemoryTree;

    use super::*;

    #[test]
    fn a_time_is_served_once_and_only_if_it_is_recent() {
        let file = "schedules: {hourly: {every: 1h, target: '*', run: 'true'}}";
        let fleet = Fleet::load(&MemoryTree::new(&[("fleet.yaml", file)])).unwrap();
        let mut served = None;
        let times = ["00:00:30", "00:59:59", "01:00:00", "01:00:01", "02:04:00", "09:06:00", "10:00:01"];
        let due = times
            .map(|time| claim(&mut served, &fleet.schedules["hourly"], format!("2027-01-01T{time}Z").parse().unwrap()));
        assert_eq!(due, [false, false, true, false, true, false, true]);
    }
}
