//! The server: agent links, keys, revisions, jobs, VM operations, the catalog, the HTTP API and the console.

mod agent_binaries;
pub mod api;
mod apply;
mod audit;
pub mod backup;
mod catalog;
pub mod check;
pub mod config;
mod console;
mod error;
mod http;
mod info;
mod inventory;
pub mod jobs;
mod keyring;
mod keys;
mod links;
mod machines;
mod metrics;
pub mod names;
mod overrides;
mod playbooks;
pub mod revision;
mod rollback;
mod rotation;
mod schedules;
pub mod secrets;
mod server;
mod shares;
mod status;
mod tokens;
mod upkeep;
mod vms;

pub use fleetd_store::DatabaseUrl;

pub use self::http::routes;
pub use self::server::{Running, runtime, start};
pub use self::vms::own_addresses;
