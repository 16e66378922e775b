//! The real programs, driven as a user drives them. Everything stays on loopback and in temporary folders, except
//! `lab`, which `tests/lab/run` starts in a network namespace.

mod access;
mod backups;
#[path = "../bench/mod.rs"]
mod bench;
mod boot;
mod command_line;
mod compatibility;
mod consul;
mod damage;
mod discovery;
mod editing;
mod enrolment;
mod files;
mod formulas;
mod harness;
mod health;
mod history;
mod importing;
mod interrupted_runs;
mod inventory;
mod jobs;
mod lab;
mod manual;
mod modules;
mod providers;
mod proxmox;
mod remote;
mod requisites;
mod revisions;
mod revocations;
mod rollouts;
mod rotation;
mod salt;
mod scale;
mod schedules;
mod secrets;
mod states;
mod store;
mod threats;
mod unread_files;
mod upgrades;
mod viewers;
mod waiting;
mod wire;
mod wrong_target;
