//! One line per event on stderr. `FLEETD_LOG` sets the level.

use std::io::Write;

use log::{LevelFilter, Log, Metadata, Record};

struct Stderr {
    /// The journal stamps lines itself.
    stamp: bool,
}

pub fn init(default: LevelFilter) {
    let level = std::env::var("FLEETD_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(default);
    if log::set_boxed_logger(Box::new(Stderr { stamp: std::env::var_os("JOURNAL_STREAM").is_none() })).is_ok() {
        log::set_max_level(level);
    }
}

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("fleetd")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let stamp = if self.stamp { format!("{:.0} ", jiff::Timestamp::now()) } else { String::new() };
        // Peers choose some of this text: they must not start a line of their own or drive the terminal.
        let message = crate::text::printable(&record.args().to_string()).replace('\n', "\n    ");
        let _ = std::io::stderr().write_all(format!("{stamp}{:<5} {message}\n", record.level()).as_bytes());
    }

    fn flush(&self) {}
}
