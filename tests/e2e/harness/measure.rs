//! Times, and what processes use.

use std::process::Command;
use std::time::{Duration, Instant};

use super::{Ran, read};

pub fn timed<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let started = Instant::now();
    let outcome = work();
    (started.elapsed(), outcome)
}

/// From its start to its exit, which must be a success.
pub fn time_of(command: &mut Command) -> (Duration, Ran) {
    timed(|| Ran::of(command, "").exits(0))
}

/// It looks more often than `wait_for`, whose pauses would be most of a short time.
pub fn as_soon_as(pause: Duration, mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < Duration::from_secs(600), "it did not happen");
        std::thread::sleep(pause);
    }
}

pub fn median(times: impl IntoIterator<Item = Duration>) -> Duration {
    let mut times = Vec::from_iter(times);
    times.sort();
    times[times.len() / 2]
}

pub fn shown(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ 1.0.. => format!("{seconds:.2} s"),
        seconds => format!("{:.1} ms", seconds * 1e3),
    }
}

pub fn report(what: &str, figure: impl std::fmt::Display) {
    println!("{what:<66}{figure}");
}

/// A field of `status` or `smaps_rollup`, like `VmRSS` or `Pss`.
pub fn mebibytes(pid: u32, field: &str) -> f64 {
    let text = ["status", "smaps_rollup"].map(|file| read(format!("/proc/{pid}/{file}").as_ref())).concat();
    let kibibytes = text
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.split_whitespace().next()?.parse::<f64>().ok());
    kibibytes.unwrap() / 1024.0
}

/// With all that it has started.
pub fn family(pid: u32) -> Vec<u32> {
    let is_child = |other: &u32| stat(*other).get(1).is_some_and(|parent| *parent == pid.to_string());
    let all =
        std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    [pid].into_iter().chain(all.filter(is_child).flat_map(family)).collect()
}

/// The fields after its name.
fn stat(pid: u32) -> Vec<String> {
    let text = read(format!("/proc/{pid}/stat").as_ref());
    text.rsplit(')').next().unwrap_or_default().split_whitespace().map(String::from).collect()
}

pub fn cpu_time(pid: u32) -> Duration {
    stat(pid).iter().skip(11).take(2).map(|ticks| Duration::from_millis(10) * ticks.parse::<u32>().unwrap()).sum()
}

pub fn descriptors(pid: u32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

pub fn mebibytes_on_disk(path: &std::path::Path) -> f64 {
    let said = Ran::of(Command::new("du").arg("-sk").arg(path), "").stdout;
    said.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
}
