//! The servers, their store, their backups and their keys.

use axum::response::Response;
use maud::html;

use super::frame::{PageContext, Section};
use super::parts::{Tone, help, or_dash, prose, table, time};
use crate::http::info::info;

pub(super) async fn show(context: PageContext) -> Response {
    let (info, store) = (info(&context.server, context.caller()).await, context.server.store.check().await);
    let servers = html! {
        @for server in &info.servers {
            tr {
                th scope="row" { (server.name) @if server.this { " " span.chip { "this one" } } }
                td { @if server.leader { (Tone::Good.badge("leads")) } @else { (Tone::Quiet.badge("follows")) } }
                td { (server.linked) }
            }
        }
    };
    let body = html! {
        header { div { h1 { "Server" } p { "fleetd " (info.version) } } }
        div #server data-live {
            @if let Err(error) = &store { p.notice.bad { (prose(&error.to_string())) } }
            (table(&["Server", "Role", "Linked agents"], servers))
            div.cards {
                section.card {
                    h2 { "Store" }
                    dl {
                        dt { "Records" } dd { (info.store) }
                        dt { "Data folder" } dd.mono { (info.data_dir) }
                        dt { "Fleet id" } dd.mono { (info.fleet_id) }
                    }
                }
                section.card {
                    h2 { "Backups" }
                    @match &info.backups {
                        None => p.dim { (help("This server makes none by the clock. Give it a `backup-dir`, or run `fleetd backup`.")) },
                        Some(backups) => {
                            dl { dt { "Folder" } dd.mono { (backups.directory) } dt { "Last" } dd { (or_dash(backups.last.map(time))) } }
                            @if let Some(error) = &backups.error { p.notice.bad { (prose(error)) } }
                        }
                    }
                }
            }
            section.card {
                h2 { "Keys" }
                dl {
                    dt { "Agents pin" } dd.mono { (info.key) @for former in &info.former_keys { small { "formerly " (former) } } }
                    dt { "HTTPS" } dd.mono { (info.https_key) }
                    dt { "Secrets" } dd.mono { (info.age_recipient) @for former in &info.former_age_recipients { small { "formerly " (former) } } }
                    dt { "SSH" } dd.mono { (or_dash(info.ssh_key.as_ref())) }
                }
            }
        }
    };
    context.page(Section::SERVER, "Server", body)
}
