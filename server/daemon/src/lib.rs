//! The server: agent links, keys, revisions, jobs, rollouts, VM operations, the catalog, the HTTP API and the console.
//!
//! Calls go down the list of modules in `ARCHITECTURE.md`. What happens below comes back as stored records and a
//! wake-up, never as a call upwards.

mod address_limits;
mod agent_binaries;
pub mod api;
mod audit;
pub mod backup;
mod calls;
mod catalog;
pub mod check;
pub mod config;
mod deploy;
pub mod directory;
mod doctor;
mod enrolment;
mod error;
mod exercises;
mod facts;
mod git;
mod http;
mod inventory;
pub mod jobs;
mod keyring;
mod keys;
mod links;
mod machines;
pub mod names;
mod nodes;
mod notify;
mod patches;
mod people;
mod playbooks;
mod problems;
mod registry;
mod review;
pub mod revisions;
mod rollouts;
mod rotation;
mod schedules;
mod scopes;
mod search;
pub mod secrets;
mod services;
mod startup;
mod status;
mod tokens;
mod trust;
mod viewers;
mod vms;

pub use fleetd_store::DatabaseUrl;

pub use self::http::routes;
pub use self::review::{WORKER_COMMAND, work_on_offline_plan};
pub use self::startup::{Running, runtime, start};
pub use self::vms::own_addresses;
