//! One module for each command.

pub mod apply;
pub mod call;
pub mod catalog;
pub mod check;
pub mod declare;
pub mod destroy;
pub mod dev;
pub mod doctor;
pub mod fmt;
pub mod history;
pub mod import;
pub mod info;
pub mod init;
pub mod jobs;
pub mod join;
pub mod keys;
pub mod local;
pub mod plan;
mod rollout;
pub mod run;
pub mod schema;
pub mod secret;
pub mod server;
pub mod status;
pub mod token;
pub mod vm;
