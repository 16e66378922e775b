//! What a VM's agent does after the VM's own steps: tell how first boot went, and fill the disks that grew.

use std::time::Duration;

use fleetd_shared::state::{Call, scalar_text};
use fleetd_shared::text::abridge;
use serde_json::Value;

use super::{Machines, View};
use crate::api::Outcome;
use crate::error::Result;
use crate::jobs::failures;
use crate::links::Link;
use crate::vms::{FirstBoot, GrowthTry, VmRecord};

const MESSAGES_KEPT: usize = 5;
const MESSAGE_LENGTH: usize = 1000;
/// After a call that got no answer on a link that is still up.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

impl Machines {
    pub(super) async fn check_first_boot(&self, link: &Link, view: &View) -> Result<()> {
        let Some(asked) = &view.vm else { return Ok(()) };
        let mut errors = Vec::new();
        if view.agent.has_guest_functions() {
            let Some(answer) = self.ask_guest(link, &Call::new("cloud_init.errors")).await else { return Ok(()) };
            errors = answer.map_or_else(|error| vec![error], |errors| messages(&errors));
        }
        errors.iter().for_each(|error| log::warn!("the first boot of {} failed: {error:?}", link.id));
        let first_boot = if errors.is_empty() { FirstBoot::Done } else { FirstBoot::Failed(errors) };
        let record = |record: &mut VmRecord| {
            if record.vm.instance == asked.vm.instance {
                record.first_boot = first_boot.clone();
            }
        };
        self.registry.vms.edit(&link.id, record).await
    }

    pub(super) async fn fill_disks(&self, link: &Link, view: &View) -> Result<()> {
        let Some((asked, growth)) = view.vm.as_ref().and_then(|vm| Some((vm, vm.disk_growth.as_ref()?))) else {
            return Ok(());
        };
        let (boot, further) = growth.sizes(&asked.vm.spec);
        let left = if boot.is_none() && further.is_empty() {
            Ok(Vec::new())
        } else if view.agent.has_guest_functions() {
            let mut call = Call::new("disk.grow");
            call.kwargs.extend(boot.map(|size| ("boot".into(), size.into())));
            call.kwargs.insert("further".into(), further.into());
            let Some(answer) = self.ask_guest(link, &call).await else { return Ok(()) };
            answer.map(|report| messages(&report["left"]))
        } else {
            Ok(vec!["its agent is too old to grow file systems; run `fleetd upgrade-agents`".into()])
        };

        let has_failed = left.is_err();
        let problem = left.map_or_else(|error| error, |left| left.join("; "));
        if !problem.is_empty() {
            log::warn!("{} does not use all of its disks: {problem:?}", link.id);
        }
        let is_settled = problem.is_empty() || growth.is_guess;
        let tried = GrowthTry { boot: link.boot().id, agent: view.agent, goal: view.goal, problem, has_failed };
        let record = |record: &mut VmRecord| {
            // A disk may have grown again meanwhile.
            if record.vm.spec != asked.vm.spec {
                return;
            }
            record.disk_growth.take_if(|_| is_settled);
            record.disk_growth.iter_mut().for_each(|growth| growth.last_try = Some(tried.clone()));
        };
        self.registry.vms.edit(&link.id, record).await
    }

    /// The function's value or its error, with secrets masked. `None` if no answer came, so that it is still due.
    async fn ask_guest(&self, link: &Link, call: &Call) -> Option<Result<Value, String>> {
        let mut outcome = self.jobs.ask_agent(link, call).await;
        self.registry.mask(&link.id, &self.registry.revisions.of_or_empty(&link.id), &mut outcome);
        match outcome {
            Outcome::Value { value, success: true } => Some(Ok(value)),
            Outcome::NoAnswer(_) => {
                if link.is_ready() {
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                None
            }
            failed => Some(Err(abridge(&failures(&failed).join("; "), MESSAGE_LENGTH).into())),
        }
    }
}

/// As much of an agent's list as is worth storing.
fn messages(list: &Value) -> Vec<String> {
    let texts = list.as_array().into_iter().flatten().filter_map(scalar_text);
    texts.take(MESSAGES_KEPT).map(|text| abridge(&without_password_hashes(&text), MESSAGE_LENGTH).into()).collect()
}

/// cloud-init quotes a `useradd` that has failed, with the hash of the user's password.
fn without_password_hashes(text: &str) -> String {
    let is_in_hash = |c: char| c.is_ascii_alphanumeric() || "$./=".contains(c);
    let mut hidden = String::new();
    let mut rest = text;
    while let Some(start) = rest.find('$') {
        let (before, from_dollar) = rest.split_at(start);
        let (word, after) = from_dollar.split_at(from_dollar.find(|c| !is_in_hash(c)).unwrap_or(from_dollar.len()));
        // A hash reads `$METHOD$SALT$DIGEST`.
        hidden.extend([before, if word.matches('$').count() >= 3 { "<password hash>" } else { word }]);
        rest = after;
    }
    hidden + rest
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_password_hash_in_an_error_is_hidden() {
        let errors = json!(["['useradd', '--password', '$6$rounds=5000$s.t$Ab/9', '-m'] in $HOME", "$y$j9T$a$b"]);
        let expected = ["['useradd', '--password', '<password hash>', '-m'] in $HOME", "<password hash>"];
        assert_eq!(messages(&errors), expected);
    }
}
