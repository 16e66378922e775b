//! `backups:` in a Proxmox site's settings.

use std::collections::BTreeMap;

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::yaml::Node;

use crate::fleet::schema::Shape::{Choice, Fields, Flag, Number, Text};
use crate::fleet::schema::{Key, key_names};
use crate::fleet::{plain_name, whole_number};
use crate::vm::BackupJob;

const MODES: [&str; 3] = ["snapshot", "suspend", "stop"];

pub(super) const JOB: &[Key] = &[
    ("schedule", Text, "In Proxmox's notation, like 02:30 or \"sun 01:00\""),
    ("storage", Text, "Where the backups go"),
    ("mode", Choice(&MODES), "How a running VM is backed up; by default snapshot"),
    ("keep", Fields(KEEP), "How many backups stay; by default as many as the storage keeps"),
    ("enabled", Flag, "`false` keeps the job from running"),
];

const KEEP: &[Key] = &[
    ("last", Number, "The newest backups"),
    ("hourly", Number, "The last of each hour"),
    ("daily", Number, "The last of each day"),
    ("weekly", Number, "The last of each week"),
    ("monthly", Number, "The last of each month"),
    ("yearly", Number, "The last of each year"),
];

pub(super) fn read((name, job): &(Node, Node)) -> Result<(String, BackupJob), Diagnostic> {
    let fields = job.fields(&key_names(JOB))?;
    let job = BackupJob {
        schedule: fields.required("schedule")?.read(schedule)?,
        storage: fields.required("storage")?.read(plain_name)?,
        mode: fields.optional("mode", |mode| mode.choice(&MODES.map(|name| (name, name))))?.unwrap_or(MODES[0]).into(),
        keep: fields.optional("keep", keep)?.unwrap_or_default(),
        is_enabled: fields.optional("enabled", Node::flag)?.unwrap_or(true),
    };
    Ok((name.read(job_name)?, job))
}

/// It becomes part of the job's id.
fn job_name(text: &str) -> Result<String, Problem> {
    if (1..=30).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
        return Ok(text.into());
    }
    Err(Problem::new("this is not a name for a backup job").next("use up to 30 letters, digits, `-` and `_`"))
}

/// Proxmox judges the rest.
fn schedule(text: &str) -> Result<String, Problem> {
    let words: Vec<&str> = text.split_whitespace().collect();
    let is_plain = text.len() <= 128 && text.chars().all(|c| c.is_ascii_alphanumeric() || " *:,./-".contains(c));
    if words.is_empty() || words.len() > 4 || !is_plain {
        let cause =
            if words.len() == 5 { "this is cron's notation, and not Proxmox's" } else { "this is not a schedule" };
        return Err(Problem::new(cause).next("write it like 02:30, or \"sun 01:00\""));
    }
    Ok(words.join(" "))
}

fn keep(node: &Node) -> Result<BTreeMap<String, u32>, Diagnostic> {
    node.fields(&key_names(KEEP))?;
    let count =
        |(period, count): &(Node, Node)| Ok((period.string()?, count.read(|text| whole_number(text, 1, 10_000))?));
    node.entries()?.iter().map(count).collect()
}
