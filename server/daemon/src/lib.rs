//! The server: agent links, keys, revisions, jobs, VM operations, the catalog and the HTTP API.

mod agent_binaries;
pub mod api;
mod apply;
mod catalog;
pub mod check;
pub mod config;
mod error;
mod http;
mod inventory;
pub mod jobs;
mod keys;
mod links;
mod machines;
mod metrics;
mod playbooks;
pub mod revision;
mod rollback;
pub mod secrets;
mod server;
mod shares;
mod status;
mod tokens;
mod vms;

pub use self::server::{Running, runtime, start};
pub use self::vms::own_addresses;
