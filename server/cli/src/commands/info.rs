//! `fleetd info`.

use std::fmt::Display;

use anyhow::Result;
use fleetd_daemon::api::{BackupInfo, Info, RevisionInfo, Role, ServerInfo, routes};
use fleetd_shared::text::counted;

use crate::Context;
use crate::output::{ago, indent};

pub async fn run(context: &Context) -> Result<()> {
    context.out.print(&context.client()?.call(routes::INFO, ()).await?, text);
    Ok(())
}

fn text(info: &Info) -> String {
    let revision = |RevisionInfo { number, author, commit, time, .. }: &RevisionInfo| {
        let commit = commit.as_ref().map(|commit| format!(", commit {commit:.12}")).unwrap_or_default();
        format!("{number}, by {author} {}{commit}", ago(*time))
    };
    let lines = [
        ("version", info.version.clone()),
        ("listening", info.listen.to_string()),
        ("https", info.https.to_string()),
        ("you", format!("{}, {}", info.caller.name, info.caller.role_text())),
        ("data", info.data_dir.clone()),
        ("store", info.store.clone()),
        ("servers", info.servers.iter().map(server).collect::<Vec<_>>().join("\n")),
        ("backups", info.backups.as_ref().map_or("none by the clock; see --backup-dir".into(), backups)),
        ("key", with_former(&info.key, &info.former_keys)),
        ("https key", info.https_key.to_string()),
        ("fleet id", info.fleet_id.clone()),
        ("age recipient", with_former(&info.age_recipient, &info.former_age_recipients)),
        (
            "ssh key",
            info.ssh_key.clone().unwrap_or_else(|| "none; install the OpenSSH client and restart the server".into()),
        ),
        (
            "agent for",
            if info.agents.is_empty() {
                "nothing; put fleetd-agent beside fleetd, or see --agent-dir".into()
            } else {
                info.agents.join(", ")
            },
        ),
        ("linked agents", info.linked.to_string()),
        ("revision", info.revision.as_ref().map_or("none yet".into(), revision)),
    ];
    let is_told =
        |name: &str| info.caller.role != Role::Planner || ["version", "you", "https key", "revision"].contains(&name);
    lines
        .iter()
        .filter(|(name, _)| is_told(name))
        .map(|(name, value)| format!("{name:<14} {}\n", indent(value, 15).trim()))
        .collect()
}

fn server(ServerInfo { name, leader, this, linked }: &ServerInfo) -> String {
    let marks = [this.then_some(", this one"), leader.then_some(", leads")];
    format!("{name}, {}{}", counted(*linked, "agent"), marks.into_iter().flatten().collect::<String>())
}

fn backups(BackupInfo { directory, last, error }: &BackupInfo) -> String {
    let failure = error.as_ref().map(|error| format!("\nthe last attempt failed: {error}")).unwrap_or_default();
    format!("in {directory}, the last {}{failure}", last.map_or("still to come".into(), ago))
}

fn with_former<T: Display>(current: &T, former: &[T]) -> String {
    former.iter().fold(current.to_string(), |text, key| format!("{text}\n{key} (former)"))
}
