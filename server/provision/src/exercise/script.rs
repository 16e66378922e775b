//! The trials of an exercise, in their order.

use fleetd_shared::units::{GIB, MIB, Size};

use super::guest::{self, Guest, Stop};
use super::{Exercise, Journal, NAME, Trial, TrialOutcome, further_disk, unplugged};
use crate::plan::Settings;
use crate::providers::{Provider, StepInput, transcript};
use crate::vm::{GuestKind, Ha, Operation, Power, Step, Vm, VmSpec};

const SECOND_DISK: &str = "second";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Create,
    Start,
    ChangeLive,
    Restart,
    ShutDown,
    EraseDisk,
    Eject,
    MoveDisk,
    Snapshot,
    Restore,
    DeleteSnapshot,
    Migrate,
    Backup,
    Ha,
    Rebuild,
}

/// Each with its name, and with the trial that must have succeeded before it.
const TRIALS: [(Kind, &str, Option<Kind>); 15] = [
    (Kind::Create, "create", None),
    (Kind::Start, "start", Some(Kind::Create)),
    (Kind::ChangeLive, "grow a disk, add one, and change the notes", Some(Kind::Start)),
    (Kind::Restart, "change cores, memory and a disk's options, with a restart", Some(Kind::Start)),
    (Kind::ShutDown, "shut down", Some(Kind::Start)),
    (Kind::EraseDisk, "erase a disk", Some(Kind::ChangeLive)),
    (Kind::Eject, "take out the first-boot ISO", Some(Kind::Start)),
    (Kind::MoveDisk, "move a disk to another storage", Some(Kind::Start)),
    (Kind::Snapshot, "take a snapshot", Some(Kind::Start)),
    (Kind::Restore, "restore the snapshot", Some(Kind::Snapshot)),
    (Kind::DeleteSnapshot, "delete the snapshot", Some(Kind::Snapshot)),
    (Kind::Migrate, "migrate", Some(Kind::Start)),
    (Kind::Backup, "join a backup job", Some(Kind::Start)),
    (Kind::Ha, "join HA, and stop and start through it", Some(Kind::Start)),
    (Kind::Rebuild, "rebuild, and keep a disk", Some(Kind::Start)),
];

/// What there is to say about a trial that has succeeded.
type Tried = Result<Option<String>, Stop>;

impl Exercise {
    /// Only one guest is on record at a time, so the second follows only once the first is gone.
    pub async fn run(&self, provider: &dyn Provider, journal: &dyn Journal) {
        for spec in self.specs() {
            if !self.run_with(spec, provider, journal).await || journal.is_cancelled() {
                break;
            }
        }
    }

    /// It ends with [`Self::clean_up`], whatever has happened before, and gives whether that succeeded.
    async fn run_with(&self, spec: &VmSpec, provider: &dyn Provider, journal: &dyn Journal) -> bool {
        let mut guest = self.guest(provider, journal, Vm::new(guest::id(), spec.clone()));
        let mut succeeded = Vec::new();
        for (kind, name, needed) in TRIALS {
            if journal.is_cancelled() {
                break;
            }
            let has_no_iso = kind == Kind::Eject && spec.container.is_some();
            if has_no_iso || needed.is_some_and(|needed| !succeeded.contains(&needed)) {
                continue;
            }
            let (tried, answers) = transcript::record(Box::pin(self.attempt(kind, &mut guest))).await;
            succeeded.extend(tried.is_ok().then_some(kind));
            journal.report(trial(name, tried, answers, &mut guest.vm)).await;
        }
        self.clean_up(provider, journal, guest.vm).await
    }

    pub async fn clean_up(&self, provider: &dyn Provider, journal: &dyn Journal, vm: Vm) -> bool {
        let mut guest = Guest { ignores_cancelling: true, ..self.guest(provider, journal, vm) };
        let (tried, answers) = transcript::record(Box::pin(self.destroy(&mut guest))).await;
        let is_gone = tried.is_ok();
        journal.report(trial("destroy, and look for what is left", tried, answers, &mut guest.vm)).await;
        is_gone
    }

    fn guest<'a>(&self, provider: &'a dyn Provider, journal: &'a dyn Journal, vm: Vm) -> Guest<'a> {
        Guest { provider, journal, uses_iso: self.uses_iso, vm, ignores_cancelling: false }
    }

    async fn attempt(&self, kind: Kind, guest: &mut Guest<'_>) -> Tried {
        match kind {
            Kind::Create => guest.create().await.map_err(|stop| match stop {
                Stop::Skipped(reason) => Stop::Failed(reason),
                other => other,
            })?,
            Kind::Start => start(guest).await?,
            Kind::ChangeLive => change_live(guest).await?,
            Kind::Restart => restart(guest).await?,
            Kind::ShutDown => return shut_down(guest).await,
            Kind::EraseDisk => erase_disk(guest).await?,
            Kind::Eject if guest.vm.has_media => guest.operate(Operation::Tidy, guest.input()).await?,
            Kind::Eject => return Err(Stop::Skipped("it has none".into())),
            Kind::MoveDisk => self.move_disk(guest).await?,
            Kind::Snapshot if !self.takes_snapshots => return Err(Stop::Skipped("the site takes none".into())),
            Kind::Snapshot => snapshot(guest, Operation::Snapshot, true).await?,
            Kind::Restore => snapshot(guest, Operation::Restore, true).await?,
            Kind::DeleteSnapshot => snapshot(guest, Operation::DeleteSnapshot, false).await?,
            Kind::Migrate => self.migrate(guest).await?,
            Kind::Backup => {
                let job = self.backup.clone().ok_or_else(|| not_used("`backup`"))?;
                guest.change(|spec| spec.backups = [(NAME.into(), job)].into()).await?;
            }
            Kind::Ha if self.uses_ha => join_ha(guest).await?,
            Kind::Ha => return Err(not_used("`ha`")),
            Kind::Rebuild => rebuild(guest).await?,
        }
        Ok(None)
    }

    async fn move_disk(&self, guest: &mut Guest<'_>) -> Result<(), Stop> {
        let storage = self.other_storage.clone().ok_or_else(|| not_used("a second storage"))?;
        guest.change(|spec| spec.disks.values_mut().for_each(|disk| disk.options.storage = Some(storage.clone()))).await
    }

    async fn migrate(&self, guest: &mut Guest<'_>) -> Result<(), Stop> {
        let (settings, inventory) = guest.look().await?;
        let others = self.other_nodes.iter().filter(|node| settings.node.as_ref() != Some(*node));
        let checked = others.map(|node| inventory.check_migration(&guest.vm.spec, &settings, node).map(|()| node));
        let node = match checked.min_by_key(Result::is_err) {
            Some(Ok(node)) => node.clone(),
            Some(Err(obstacle)) => return Err(Stop::Skipped(obstacle.cause)),
            None => return Err(Stop::Skipped("the site has no other node".into())),
        };
        let home = settings.node;
        let operation = if settings.abilities.moves { Operation::Migrate } else { Operation::Reboot };
        guest.operate(operation, StepInput { destination: Some(node.clone()), ..guest.input() }).await?;
        let (moved, inventory) = guest.look().await?;
        if moved.node.as_ref() != Some(&node) {
            return Err(Stop::Failed(format!("every request succeeded, but it is not on {node}")));
        }
        // It is rebuilt where it is, so it has to be where its template can be had.
        if guest.vm.spec.template.is_some() && inventory.template_for(&guest.vm.spec, &node).is_none() {
            guest.operate(operation, StepInput { destination: home, ..guest.input() }).await?;
        }
        Ok(())
    }

    async fn destroy(&self, guest: &mut Guest<'_>) -> Tried {
        // It never got as far as a plan.
        if guest.vm.node.is_none() {
            return guest.journal.keep(None).await.map(|()| None).map_err(Stop::Failed);
        }
        // A trial that failed may have set up a part of these.
        guest.vm.spec.ha = self.uses_ha.then(Ha::default);
        guest.vm.spec.backups = self.backup.iter().map(|job| (NAME.into(), job.clone())).collect();
        let (input, mut remark) = (guest.input(), None);
        for &step in Operation::Destroy.steps() {
            match guest.take(step, &input).await {
                Err(Stop::Failed(reason)) if step == Step::Deregister => remark = Some(reason),
                outcome => outcome?,
            }
        }
        let remains = guest.provider.remains(&guest.vm).await?;
        guest.journal.keep(None).await.map_err(Stop::Failed)?;
        match (remains.is_empty(), remark) {
            (false, _) => Err(Stop::Failed(format!("this is left, or was there before: {}", remains.join(", ")))),
            (true, Some(reason)) => {
                Err(Stop::Failed(format!("the guest is gone, but its HA rule may be left: {reason}")))
            }
            (true, None) => Ok(None),
        }
    }
}

fn trial(name: &str, tried: Tried, answers: Vec<String>, vm: &mut Vm) -> Trial {
    let warning = vm.warning.take();
    let (outcome, detail) = match tried {
        Ok(remark) => (TrialOutcome::Ok, remark.or(warning)),
        Err(Stop::Failed(reason)) => (TrialOutcome::Failed, Some(reason)),
        Err(Stop::Skipped(reason)) => (TrialOutcome::Skipped, Some(reason)),
        Err(Stop::Cancelled) => (TrialOutcome::Skipped, Some("the exercise was cancelled".into())),
    };
    let name = if vm.spec.kind() == GuestKind::Container { format!("container: {name}") } else { name.into() };
    Trial { name, outcome, detail, answers }
}

fn not_used(what: &str) -> Stop {
    Stop::Skipped(format!("the files do not use {what}"))
}

/// Every NIC that it has from its template is unplugged first.
async fn start(guest: &mut Guest<'_>) -> Result<(), Stop> {
    let present = guest.look().await?.0.nics.unwrap_or_default();
    let nics: Vec<_> = (0..).map_while(|number| present.get(&number)).map(unplugged).collect();
    if nics.len() < present.len() {
        return Err(Stop::Skipped("its template has a gap among its NICs, so not all can be unplugged".into()));
    }
    guest.change(|spec| (spec.nics, spec.power) = (nics, Some(Power::Running))).await
}

async fn change_live(guest: &mut Guest<'_>) -> Result<(), Stop> {
    guest
        .change(|spec| {
            spec.description.iter_mut().for_each(|text| text.push_str("\n\nIts notes have changed."));
            let limit = (spec.kind() == GuestKind::Vm).then_some(1000);
            spec.disks.values_mut().for_each(|disk| (disk.size, disk.options.read_iops) = (Size(2 * GIB), limit));
            spec.disks.extend([further_disk(spec.kind(), SECOND_DISK)]);
        })
        .await
}

async fn restart(guest: &mut Guest<'_>) -> Result<(), Stop> {
    let present = guest.look().await?.0.disk_options;
    guest
        .change(|spec| {
            (spec.cores, spec.memory) = (Some(2), Some(Size(768 * MIB)));
            for disk in spec.disks.values_mut() {
                let Some(options) = disk.slot.as_ref().and_then(|slot| present.get(slot)) else { continue };
                match options.discard {
                    Some(is_on) => disk.options.discard = Some(!is_on),
                    None => disk.options.backup = options.backup.map(|is_on| !is_on),
                }
            }
        })
        .await
}

/// A guest that has only just started, or has no system, does not answer its power button.
async fn shut_down(guest: &mut Guest<'_>) -> Tried {
    let remark = match guest.vm.spec.template {
        None => Some("it has no system to ask, so its power was cut".to_owned()),
        Some(_) => match guest.take(Step::Stop, &StepInput { force: false, ..guest.input() }).await {
            Err(Stop::Failed(reason)) if reason.contains("did not shut down") => {
                Some("the request was taken, but the guest was not up enough to follow it, so its power was cut".into())
            }
            outcome => outcome.map(|()| None)?,
        },
    };
    guest.operate(Operation::Reboot, guest.input()).await?;
    Ok(remark)
}

/// While it is off, since a guest with no system never lets go of a disk.
async fn erase_disk(guest: &mut Guest<'_>) -> Result<(), Stop> {
    guest.take(Step::Stop, &guest.input()).await?;
    guest.change(|spec| _ = spec.disks.remove(&further_disk(spec.kind(), SECOND_DISK).0)).await
}

async fn snapshot(guest: &mut Guest<'_>, operation: Operation, is_listed_afterwards: bool) -> Result<(), Stop> {
    guest.operate(operation, guest.input()).await?;
    let is_listed = guest.provider.snapshots(&guest.vm).await?.iter().any(|snapshot| snapshot.name == NAME);
    if is_listed != is_listed_afterwards {
        return Err(Stop::Failed("every request succeeded, but the list of its snapshots does not show that".into()));
    }
    Ok(())
}

/// On its own node alone, so that HA never moves it.
async fn join_ha(guest: &mut Guest<'_>) -> Result<(), Stop> {
    let nodes = guest.look().await?.0.node.into_iter().collect();
    guest.change(|spec| spec.ha = Some(Ha { nodes, is_strict: true, ..Ha::default() })).await?;
    guest.change(|spec| spec.power = Some(Power::Stopped)).await?;
    guest.change(|spec| spec.power = Some(Power::Running)).await
}

async fn rebuild(guest: &mut Guest<'_>) -> Result<(), Stop> {
    let identity = |settings: Settings| (settings.uuid, settings.nics);
    let before = identity(guest.look().await?.0);
    guest.rebuild().await?;
    if identity(guest.look().await?.0) != before {
        return Err(Stop::Failed("every request succeeded, but its uuid or its NICs have changed".into()));
    }
    Ok(())
}
