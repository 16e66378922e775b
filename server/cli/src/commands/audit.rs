//! `fleetd audit`.

use anyhow::Result;
use fleetd_daemon::api::{AuditEntry, AuditQuery, routes};
use fleetd_shared::text::json_name;

use crate::Context;
use crate::output::table;

#[derive(clap::Args)]
pub struct Args {
    /// Words that an entry must have, like a name, an action or a machine that it touched; '"word"' is exact
    #[arg(value_name = "WORD")]
    words: Vec<String>,
    /// How many of the newest entries to show
    #[arg(short = 'n', long, default_value_t = 50)]
    limit: usize,
}

pub async fn run(context: &Context, Args { words, limit }: Args) -> Result<()> {
    let client = context.client()?;
    let (mut entries, mut next) = (Vec::new(), Some(String::new()));
    while let Some(before) = next.filter(|_| entries.len() < limit) {
        let query = AuditQuery { search: words.join(" "), before: Some(before), limit: Some(limit - entries.len()) };
        let page = client.call(routes::AUDIT, &query).await?;
        entries.extend(page.entries);
        next = page.next;
    }
    entries.reverse();
    let row = |AuditEntry { time, author, via, action, subject, detail, .. }: &AuditEntry| {
        let what = if detail.is_empty() { subject.clone() } else { format!("{subject}: {detail}") };
        [time.strftime("%Y-%m-%dT%H:%M:%SZ").to_string(), author.clone(), via.clone(), json_name(action), what]
    };
    context.out.print(&entries, |entries| table(["TIME", "BY", "VIA", "ACTION", "WHAT"], entries.iter().map(row)));
    Ok(())
}
