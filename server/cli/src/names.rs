//! Turns the names that people type into ids, which differ with `ids: fqdn`.

use anyhow::Result;
use fleetd_daemon::api::routes;
use fleetd_daemon::names::resolve;
use fleetd_provision::fleet::Fleet;
use fleetd_shared::names::NodeId;

use crate::client::Client;
use crate::exit::bad_input;

/// Among the machines that the server knows. A text that is no name, such as a glob, comes back as it is.
pub async fn on_server(client: &Client, text: &str) -> Result<String> {
    let Ok(name) = text.parse() else { return Ok(text.into()) };
    Ok(client.call(routes::RESOLVE_NAME, &name).await?.to_string())
}

/// Among the machines that the files declare.
pub fn in_files(fleet: &Fleet, name: &NodeId) -> Result<NodeId> {
    resolve(name, &fleet.settings, &fleet.machines.keys().cloned().collect()).map_err(bad_input)
}
