//! Puts an event into words. It reads no clock and does no I/O.

use std::collections::BTreeSet;

use fleetd_provision::fleet::notify::EventKind;
use fleetd_shared::limits;
use fleetd_shared::text::{abridge, counted, json_name, printable};
use jiff::Timestamp;
use serde::Serialize;

use super::conditions::Item;
use super::episodes::Event;
use super::queue::Queued;
use super::summary::RolloutSummary;
use crate::revisions::Revision;
use crate::secrets::Vault;

const FLEET_LENGTH: usize = 40;
const NAME_LENGTH: usize = 80;
const DETAIL_LENGTH: usize = 160;
const ITEMS_LISTED: usize = 20;
/// Of `limits::NOTIFY_TEXT`, what is kept for the lines after the list.
const ROOM_FOR_ENDING: usize = 300;

/// As JSON, this is what a `webhook` gets. Every text in it is masked and short, and only `text` has line breaks.
#[derive(Debug, Serialize)]
pub(super) struct Message {
    /// The same in each attempt, so that a receiver can tell a repeat.
    pub id: String,
    /// An event's name, or `test`.
    pub event: String,
    pub time: Timestamp,
    pub fleet: Option<String>,
    pub failure: bool,
    pub title: String,
    pub text: String,
    pub count: usize,
    pub items: Vec<Item>,
    pub rollout: Option<RolloutSummary>,
}

impl Message {
    pub const TEST: &str = "test";
}

/// Speaks for one fleet.
pub(super) struct Voice<'a> {
    fleet: Option<&'a str>,
    vault: &'a Vault,
}

impl<'a> Voice<'a> {
    pub fn of(revision: &'a Revision) -> Self {
        Self { fleet: revision.fleet.settings.name.as_deref(), vault: &revision.vault }
    }

    /// `dropped` is the number of messages that were given up before this one.
    pub fn announce(&self, queued: &Queued, dropped: u64) -> Message {
        let event = self.cleaned_event(&queued.event);
        let (headline, next_step) = wording(&event);
        let mut lines = event.rollout.as_ref().map(about_rollout).unwrap_or_default();
        add_items(&mut lines, &event);
        lines.push(String::new());
        lines.push(format!("That was at {}. {next_step}", minute(event.time)));
        if dropped > 0 {
            lines.push(format!("{} before this one could not be delivered.", counted(dropped as usize, "message")));
        }
        Message {
            id: format!("{}-{}", event.time.as_second(), queued.number),
            event: json_name(event.kind),
            failure: EventKind::FAILURES.contains(&event.kind),
            count: event.count,
            items: event.items,
            rollout: event.rollout,
            ..self.message(&headline, lines.join("\n"), event.time)
        }
    }

    pub fn test(&self, author: &str, events: &BTreeSet<EventKind>, now: Timestamp) -> Message {
        let events: Vec<String> = events.iter().map(json_name).collect();
        let author = self.cleaned(author, NAME_LENGTH);
        let text = format!("{author} sent this with `fleetd notify test`.\nIts events are {}.", events.join(", "));
        self.message("This is a test", text, now)
    }

    /// One that is about no event.
    fn message(&self, headline: &str, text: String, time: Timestamp) -> Message {
        let fleet = self.fleet.map(|name| self.cleaned(name, FLEET_LENGTH));
        Message {
            id: format!("{}-{}", time.as_nanosecond(), Message::TEST),
            event: Message::TEST.into(),
            time,
            title: format!("[{}] {headline}", fleet.as_deref().unwrap_or("fleetd")),
            fleet,
            failure: false,
            text,
            count: 0,
            items: Vec::new(),
            rollout: None,
        }
    }

    fn cleaned_event(&self, event: &Event) -> Event {
        let mut event = event.clone();
        for item in &mut event.items {
            item.name = self.cleaned(&item.name, NAME_LENGTH);
            item.detail = self.cleaned(&item.detail, DETAIL_LENGTH);
        }
        if let Some(rollout) = &mut event.rollout {
            rollout.author = self.cleaned(&rollout.author, NAME_LENGTH);
            for text in rollout.message.iter_mut().chain(&mut rollout.reason) {
                *text = self.cleaned(text, DETAIL_LENGTH);
            }
        }
        event
    }

    /// Masking comes first, because it would not know a secret that is escaped or cut.
    fn cleaned(&self, text: &str, length: usize) -> String {
        let mut text = text.to_owned();
        self.vault.mask(&mut text);
        abridge(&one_line(&text), length).into()
    }
}

pub(super) fn one_line(text: &str) -> String {
    printable(&text.split_whitespace().collect::<Vec<_>>().join(" ")).into()
}

/// Like `2027-01-01 03:00 UTC`.
pub(super) fn minute(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M UTC").to_string()
}

/// The headline, and what to do.
fn wording(event: &Event) -> (String, String) {
    let count = event.count;
    let only = event.items.first().filter(|_| count == 1).map(|item| &item.name);
    let rollout = |outcome: &str| {
        let Some(RolloutSummary { id, subject, .. }) = &event.rollout else { return Default::default() };
        (format!("Rollout {id} {outcome} ({subject})"), format!("See `fleetd rollout show {id}`."))
    };
    let (headline, command) = match (event.kind, only) {
        (EventKind::RolloutFailed, _) => return rollout("failed"),
        (EventKind::RolloutSucceeded, _) => return rollout("succeeded"),
        (EventKind::RunFailed, Some(name)) => (format!("The run on {name} failed"), "fleetd status"),
        (EventKind::RunFailed, None) => (format!("The runs on {count} machines failed"), "fleetd status"),
        (EventKind::Drift, Some(name)) => (format!("{name} has drifted"), "fleetd status"),
        (EventKind::Drift, None) => (format!("{count} machines have drifted"), "fleetd status"),
        (EventKind::MachineDown, Some(name)) => (format!("{name} is down"), "fleetd status"),
        (EventKind::MachineDown, None) => (format!("{count} machines are down"), "fleetd status"),
        (EventKind::KeyPending, Some(name)) => (format!("The key of {name} is waiting"), "fleetd-key list"),
        (EventKind::KeyPending, None) => (format!("{count} keys are waiting"), "fleetd-key list"),
        (EventKind::BackupMissed, _) => ("A backup was missed".into(), "fleetd info"),
        (EventKind::TokenExpiring, Some(name)) => (format!("The token {name} expires soon"), "fleetd token list"),
        (EventKind::TokenExpiring, None) => (format!("{count} tokens expire soon"), "fleetd token list"),
        (EventKind::GitFailed, _) => ("The git branch cannot be followed".into(), "fleetd git status"),
        (EventKind::GitWaiting, _) => ("A commit waits for approval".into(), "fleetd git status"),
    };
    (headline, format!("See `{command}`."))
}

fn about_rollout(rollout: &RolloutSummary) -> Vec<String> {
    let mut lines = Vec::from_iter(rollout.reason.iter().map(|reason| format!("Reason: {reason}")));
    lines.push(format!("Machines: {}", rollout.machines.text()));
    lines.push(format!("Started by: {}", rollout.author));
    lines.extend(rollout.message.iter().map(|message| format!("Message: {message}")));
    lines
}

/// As many as there is room for, and then the number of the rest.
fn add_items(lines: &mut Vec<String>, event: &Event) {
    if !lines.is_empty() && event.count > 0 {
        lines.push(String::new());
    }
    let mut size: usize = lines.iter().map(|line| escaped_size(line)).sum();
    let mut listed = 0;
    for Item { name, detail } in event.items.iter().take(ITEMS_LISTED) {
        let line = format!("{name}: {detail}");
        size += escaped_size(&line);
        if size > limits::NOTIFY_TEXT - ROOM_FOR_ENDING {
            break;
        }
        lines.push(line);
        listed += 1;
    }
    if listed < event.count {
        lines.push(format!("and {} more", event.count - listed));
    }
}

/// The most bytes that a line takes in any format, with its line break.
fn escaped_size(line: &str) -> usize {
    line.len() + "amp;".len() * line.matches(['&', '<', '>']).count() + 1
}

#[cfg(test)]
pub(super) mod tests {
    use fleetd_shared::secret::Secret;
    use serde_json::json;

    use super::*;
    use crate::notify::queue::Queue;
    use crate::notify::summary::EndedRollout;
    use crate::notify::summary::tests::info;
    use crate::secrets::{SecretsFile, SecretsKey, seal};

    /// In a fleet that has the secret `hunter2`.
    fn announced(fleet: &str, event: Event, dropped: u64) -> Message {
        let key = SecretsKey::generate();
        let sealed = [("db".into(), seal(&Secret::new("hunter2"), &[key.recipient()]).unwrap())].into();
        let vault = Vault::open(&SecretsFile { sealed, ..SecretsFile::default() }, Some(&key), BTreeSet::new());
        let mut queue = Queue::default();
        queue.add(event);
        let queued = queue.waiting().next().unwrap();
        Voice { fleet: Some(fleet), vault: &vault }.announce(queued, dropped)
    }

    /// A failed rollout that has this text wherever a person or a machine could put any.
    pub fn full_of(text: &str) -> Message {
        let fields = json!({"author": text, "message": text, "reason": text});
        let mut rollout = EndedRollout::of(&info(7, "failed", fields)).unwrap();
        rollout.failures.extend((0..500).map(|number| (format!("vm-{number}").parse().unwrap(), text.into())));
        announced(text, Event::of_rollout(EventKind::RolloutFailed, &rollout), 1)
    }

    #[test]
    fn a_failed_rollout_says_what_failed_and_where_to_look() {
        let fields = json!({"message": "New port for hunter2", "reason": "a failed: x", "failed": 1, "waiting": 2});
        let mut rollout = EndedRollout::of(&info(7, "failed", fields)).unwrap();
        rollout.failures.insert("a".parse().unwrap(), "its agent is not linked".into());
        let message = announced("lab", Event::of_rollout(EventKind::RolloutFailed, &rollout), 2);
        assert_eq!(message.title, "[lab] Rollout 7 failed (apply of revision 3)");
        assert_eq!(
            message.text,
            "Reason: a failed\nMachines: 0 done, 1 failed, 2 waiting\nStarted by: ada\nMessage: New port for <secret>\n\n\
             a: its agent is not linked\n\nThat was at 2027-01-01 00:01 UTC. See `fleetd rollout show 7`.\n\
             2 messages before this one could not be delivered."
        );
    }

    #[test]
    fn one_machine_is_named_and_many_are_counted() {
        for (count, title, last_listed) in
            [(1, "[lab] vm-0 is down", "vm-0: x"), (500, "[lab] 500 machines are down", "and 480 more")]
        {
            let items = (0..count).map(|number| Item { name: format!("vm-{number}"), detail: "x".into() });
            let message = announced("lab", Event::new(EventKind::MachineDown, Timestamp::UNIX_EPOCH, items), 0);
            assert_eq!((message.title.as_str(), message.text.lines().nth_back(2)), (title, Some(last_listed)));
        }
    }

    #[test]
    fn no_text_brings_a_secret_a_control_character_or_a_line_of_its_own() {
        let message = full_of("hunter2\r\nBcc: a@example.org\u{1b}[2J\u{202e}\u{2028}\0");
        assert!(!serde_json::to_string(&message).unwrap().contains("hunter2"));
        for line in message.text.split('\n').chain([message.title.as_str()]) {
            assert!(line.chars().all(|c| !c.is_control() && !"\u{202e}\u{2028}".contains(c)), "{line:?}");
            assert!(!line.starts_with("Bcc"), "{line:?}");
        }
    }

    #[test]
    fn no_text_makes_a_message_too_long() {
        for character in ["a", "&", "\u{1f980}", "\0"] {
            let text = full_of(&character.repeat(10_000)).text;
            assert!(escaped_size(&text) <= limits::NOTIFY_TEXT, "{character}: {}", escaped_size(&text));
        }
    }
}
