//! Benchmarks, which `tests/bench/run` starts. They check that the work was done, and assert no time.

mod cfengine;
mod consul;
mod fleetd;
mod growth;
mod offline;
mod peers;
mod salt;
mod states;
pub mod work;

use std::path::PathBuf;

fn installed(variable: &str) -> PathBuf {
    std::env::var(variable).expect("this runs under tests/bench/run").into()
}
