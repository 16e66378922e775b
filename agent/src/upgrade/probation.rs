//! What a process that starts does about an upgrade that an earlier one began.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use fleetd_shared::wire::Upgraded;
use fleetd_shared::{VERSION, fs};
use tokio::time::timeout;

use super::{Handover, Stage, Upgrader, own_digest, reply};
use crate::journal::{Entry, Journal};

/// A new program that is not yet installed.
pub(crate) struct Probation {
    upgrader: Arc<Upgrader>,
    handover: Handover,
    job: Arc<Entry>,
}

impl Upgrader {
    /// Unless this process is on probation, an unfinished upgrade ends here, and its result waits for the server.
    pub(crate) fn start(
        data_dir: &Path,
        journal: &Journal,
        stage: Option<Stage>,
    ) -> Result<(Arc<Self>, Option<Probation>)> {
        let handover_file = data_dir.join("upgrade.json");
        let handover: Option<Handover> =
            std::fs::read(&handover_file).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let installed = match (&handover, stage) {
            (Some(handover), Some(Stage::Probation)) => handover.installed.clone(),
            (None, Some(Stage::Probation)) => return Err(anyhow!("{} cannot be read", handover_file.display())),
            _ => std::env::current_exe().context("cannot find the agent's own program; is /proc mounted?")?,
        };
        let upgrader = Arc::new(Self { installed, handover_file, under_way: ().into(), asked: Default::default() });
        let Some(handover) = handover else { return Ok((upgrader, None)) };
        let job = journal.take_over(&handover.job);
        if stage == Some(Stage::Probation) {
            return Ok((upgrader.clone(), Some(Probation { upgrader, handover, job })));
        }
        job.add(reply(match own_digest().is_ok_and(|own| own == handover.order.program.digest) {
            true => Ok(handover.success()),
            false => Err(anyhow!(
                "it went back to version {VERSION}: the new agent passed its trial, but then did not take over; see \
                 `journalctl -u fleetd-agent` there"
            )),
        }));
        upgrader.clean_up();
        Ok((upgrader, None))
    }
}

impl Handover {
    fn success(self) -> Upgraded {
        Upgraded { changed: true, old: self.old_version, new: VERSION.into() }
    }
}

impl Probation {
    /// Installs this program once a server has reached it, or else becomes the old one again.
    pub async fn install_or_revert(self) {
        let Self { upgrader, handover, job } = self;
        let linked = timeout(Duration::from_millis(handover.order.patience_ms), upgrader.asked.notified()).await;
        if let Err(error) = linked.ok().context("it did not link in time").and_then(|()| install(&upgrader)) {
            log::error!("the new agent gives way to version {}: {error:#}", handover.old_version);
            nix::unistd::alarm::cancel();
            log::error!("{:#}", upgrader.exec(&upgrader.installed, None));
            std::process::exit(1);
        }
        upgrader.clean_up();
        log::info!("version {VERSION} has taken over from {}", handover.old_version);
        job.add(reply(Ok(handover.success())));
    }
}

fn install(upgrader: &Upgrader) -> Result<()> {
    let installed = &upgrader.installed;
    std::fs::rename(upgrader.staged(), installed).map_err(|error| fs::at(installed, "replace", error))?;
    Ok(installed.parent().map_or(Ok(()), fs::sync_directory)?)
}
