//! `fleetd info`.

use anyhow::Result;
use fleetd_daemon::api::{Info, RevisionInfo};

use crate::Context;
use crate::output::ago;

pub async fn run(context: &Context) -> Result<()> {
    context.out.print(&context.client()?.get("/v1/info").await?, text);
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
        ("data", info.data_dir.clone()),
        ("key", info.key.to_string()),
        ("fleet id", info.fleet_id.clone()),
        ("age recipient", info.age_recipient.clone()),
        (
            "ssh key",
            info.ssh_key.clone().unwrap_or_else(|| "none; install the OpenSSH client and restart the server".into()),
        ),
        (
            "agent for",
            if info.agents.is_empty() {
                "nothing; put fleetd-agent beside fleetd".into()
            } else {
                info.agents.join(", ")
            },
        ),
        ("linked agents", info.linked.to_string()),
        ("revision", info.revision.as_ref().map_or("none yet".into(), revision)),
    ];
    lines.iter().map(|(name, value)| format!("{name:<14} {value}\n")).collect()
}
