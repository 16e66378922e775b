//! Runs `fleetd doctor --exercise`. The leader does the work, and the scratch guest is on record before each step, so it
//! is removed whatever becomes of the command or of the server.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use fleetd_provision::exercise::{Declared, Exercise, Journal, Trial, TrialOutcome};
use fleetd_provision::providers::{GuestId, NodeAgents, Provider};
use fleetd_provision::vm::{Vm, VmSpec};
use fleetd_shared::digest::Digest;
use fleetd_store::{Record, Store, Table};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};

use crate::api::{Action, Caller, ExerciseInfo, ExerciseRequest};
use crate::audit::Audit;
use crate::error::{Error, Result};
use crate::machines::Machines;
use crate::registry::Registry;
use crate::revisions::Revision;
use crate::vms::Sites;

pub(crate) struct Exercises {
    /// Each site's latest.
    records: Table<ExerciseRecord>,
    registry: Arc<Registry>,
    machines: Arc<Machines>,
    audit: Arc<Audit>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct ExerciseRecord {
    /// The working copy that declares the site.
    snapshot: Digest,
    exercise: Exercise,
    state: State,
    is_cancelled: bool,
    /// Set for as long as anything of it may exist.
    guest: Option<Vm>,
    trials: Vec<Trial>,
}

impl Record for ExerciseRecord {
    type Key = String;
    const TABLE: &'static str = "exercises";
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Asked,
    Begun,
    Over,
}

impl ExerciseRecord {
    fn info(&self) -> ExerciseInfo {
        ExerciseInfo {
            creates: self.exercise.creates(),
            trials: self.trials.clone(),
            is_over: self.state == State::Over,
            has_guest: self.guest.is_some(),
        }
    }
}

impl Exercises {
    pub async fn load(
        store: &Store,
        registry: Arc<Registry>,
        machines: Arc<Machines>,
        audit: Arc<Audit>,
    ) -> Result<Self> {
        Ok(Self { records: Table::load(store).await?, registry, machines, audit })
    }

    /// Without `start`, it only says what it would create.
    pub async fn request(&self, site: &String, request: ExerciseRequest, caller: &Caller) -> Result<ExerciseInfo> {
        let sites = &self.registry.vms.sites;
        sites.guard_credentials(caller, Some(request.snapshot)).await?;
        let revision = self.registry.revisions.open(request.snapshot).await?;
        Sites::require(&revision, site)?;
        let earlier = self.records.get(site);
        if earlier.as_ref().is_some_and(|record| record.state != State::Over) {
            return Err(under_way(site));
        }
        let record = match earlier.filter(|record| record.guest.is_some()) {
            // Its guest could not be removed, so that is all that is tried.
            Some(earlier) => ExerciseRecord {
                snapshot: request.snapshot,
                state: State::Begun,
                trials: Vec::new(),
                ..(*earlier).clone()
            },
            None => ExerciseRecord {
                snapshot: request.snapshot,
                exercise: self.design(&revision, site, request.template.as_deref()).await?,
                state: State::Asked,
                is_cancelled: false,
                guest: None,
                trials: Vec::new(),
            },
        };
        if request.start {
            let start = |slot: &mut Option<ExerciseRecord>| {
                let is_free = slot.as_ref().is_none_or(|earlier| earlier.state == State::Over);
                *slot = if is_free { Some(record.clone()) } else { slot.take() };
                is_free
            };
            if !self.records.update(site, start).await? {
                return Err(under_way(site));
            }
            self.audit.record(caller, Action::Exercise, site, "").await;
        }
        Ok(record.info())
    }

    async fn design(&self, revision: &Revision, site: &str, template: Option<&str>) -> Result<Exercise> {
        let (fleet, provider) = (&revision.fleet, self.registry.vms.sites.provider(revision, site)?);
        let declared = Declared {
            site,
            capabilities: fleet.sites[site].capabilities(),
            vms: &fleet.specs_on(site),
            networks: &fleet.own_networks(site),
        };
        Exercise::design(&*provider, &declared, template).await.map_err(Error::Invalid)
    }

    pub fn show(&self, site: &String) -> Result<ExerciseInfo> {
        let missing =
            || Error::invalid(format!("the site {site} has had no exercise"), "run `fleetd doctor --exercise`");
        self.records.get(site).map(|record| record.info()).ok_or_else(missing)
    }

    /// The step that is under way ends first, and then the guest is removed.
    pub async fn cancel(&self, site: &String) -> Result<ExerciseInfo> {
        self.edit(site, |record| record.is_cancelled = true).await?;
        self.show(site)
    }

    async fn edit(&self, site: &String, mut change: impl FnMut(&mut ExerciseRecord)) -> Result<()> {
        Ok(self.records.update(site, |slot| slot.iter_mut().for_each(&mut change)).await?)
    }

    /// For the leader.
    pub async fn drive(&self) {
        let (changed, mut running, mut sites) = (self.records.watch(), FuturesUnordered::new(), BTreeSet::new());
        loop {
            for (site, record) in self.records.all() {
                if record.state != State::Over && sites.insert(site.clone()) {
                    running.push(self.carry_out(site, record));
                }
            }
            tokio::select! {
                Some(site) = running.next() => {
                    sites.remove(&site);
                }
                _ = changed.take() => {}
            }
        }
    }

    /// One that an earlier leader began is only cleaned up.
    async fn carry_out(&self, site: String, record: Arc<ExerciseRecord>) -> String {
        let work = async {
            self.edit(&site, |record| record.state = State::Begun).await?;
            let (revision, provider) = self.connect(&site, record.snapshot).await?;
            let journal = Stored { exercises: self, site: &site, revision: &revision };
            if record.state == State::Asked {
                record.exercise.run(&*provider, &journal).await;
                return Ok(());
            }
            journal.report(stopped("an earlier exercise was cut short, so only its guest is removed".into())).await;
            if let Some(guest) = record.guest.clone() {
                record.exercise.clean_up(&*provider, &journal, guest).await;
            }
            Ok(())
        };
        let failure = work.await.err().map(|error: Error| stopped(error.to_string()));
        let end = |record: &mut ExerciseRecord| {
            record.trials.extend(failure.clone());
            record.state = State::Over;
        };
        if let Err(error) = self.edit(&site, end).await {
            error.log("end an exercise");
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
        site
    }

    /// A working copy that was never published is not kept for long.
    async fn connect(&self, site: &str, snapshot: Digest) -> Result<(Arc<Revision>, Arc<dyn Provider>)> {
        let sites = &self.registry.vms.sites;
        match self.registry.revisions.open(snapshot).await {
            Ok(revision) => Ok((revision.clone(), sites.provider(&revision, site)?)),
            Err(_) => sites.current(site).map_err(|cause| Error::Conflict(cause.into())),
        }
    }
}

fn under_way(site: &str) -> Error {
    Error::conflict(format!("an exercise is under way on the site {site}"), "try again once it has ended")
}

fn stopped(reason: String) -> Trial {
    Trial { name: "the exercise".into(), outcome: TrialOutcome::Failed, detail: Some(reason), answers: Vec::new() }
}

struct Stored<'a> {
    exercises: &'a Exercises,
    site: &'a String,
    revision: &'a Arc<Revision>,
}

#[async_trait]
impl Journal for Stored<'_> {
    async fn keep(&self, guest: Option<&Vm>) -> Result<(), String> {
        self.exercises.edit(self.site, |record| record.guest = guest.cloned()).await.map_err(|error| error.to_string())
    }

    async fn report(&self, trial: Trial) {
        if let Err(error) = self.exercises.edit(self.site, |record| record.trials.push(trial.clone())).await {
            error.log("record a trial of an exercise");
        }
    }

    fn is_cancelled(&self) -> bool {
        self.exercises.records.get(self.site).is_some_and(|record| record.is_cancelled)
    }

    fn image_files(&self, spec: &VmSpec) -> BTreeMap<String, PathBuf> {
        self.exercises.machines.image_files(spec)
    }

    fn node_agents(&self) -> Arc<dyn NodeAgents> {
        self.exercises.machines.node_agents(self.revision, self.site)
    }

    fn reserved_ids(&self) -> BTreeSet<GuestId> {
        self.exercises.registry.vms.reserved_ids(self.revision, self.site, None)
    }
}
