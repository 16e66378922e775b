//! Offers to accept waiting keys at the terminal. It never blocks, so `fleetd-key` in another terminal works too.

use std::collections::BTreeSet;
use std::sync::mpsc::{Receiver, sync_channel};

use anyhow::Result;
use fleetd_daemon::api::{KeyAction, KeyInfo, KeyState, MachineStatus, Stage, routes};
use fleetd_shared::names::NodeId;

use crate::client::Client;
use crate::commands::keys;
use crate::output::stages::StageLines;
use crate::terminal;

#[derive(Default)]
pub struct KeyOffer {
    offered: Vec<KeyInfo>,
    typed_lines: Option<Receiver<String>>,
}

impl KeyOffer {
    pub async fn update<'a>(
        &mut self,
        client: &Client,
        lines: &StageLines,
        machines: impl IntoIterator<Item = &'a MachineStatus>,
    ) -> Result<()> {
        if !terminal::is_interactive() {
            return Ok(());
        }
        // An answer counts only for the keys that had been shown when it was typed, so it is read first.
        if self.was_answered_yes() {
            let changes = keys::change(client, KeyAction::Accept, &self.offered, false).await?;
            for error in changes.iter().filter_map(|change| change.error.as_ref()) {
                lines.say(error);
            }
        }

        let is_waiting = |machine: &&MachineStatus| machine.stage == Stage::WaitingForKey && machine.vm.is_some();
        let mut waiting: BTreeSet<&NodeId> = machines.into_iter().filter(is_waiting).map(|it| &it.id).collect();
        // This leaves in `waiting` those that have had no offer yet.
        self.offered.retain(|key| waiting.remove(&key.id));
        if waiting.is_empty() {
            return Ok(());
        }
        for key in client.call(routes::KEYS, ()).await? {
            if key.state != KeyState::Pending || !waiting.contains(&key.id) {
                continue;
            }
            let Some(proof) = &key.proof else { continue };
            let id = &key.id;
            lines.say(&format!("       Its token proves that {id} is {proof}. Type y and Enter to accept it here."));
            self.offered.push(key);
            self.typed_lines.get_or_insert_with(read_lines_in_background);
        }
        Ok(())
    }

    fn was_answered_yes(&self) -> bool {
        let Some(typed_lines) = &self.typed_lines else { return false };
        typed_lines.try_iter().any(|line| terminal::is_yes(&line))
    }
}

fn read_lines_in_background() -> Receiver<String> {
    let (sender, receiver) = sync_channel(1);
    std::thread::spawn(move || std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
    receiver
}
