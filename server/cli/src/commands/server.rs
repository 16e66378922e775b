//! `fleetd server`.

use anyhow::Result;
use fleetd_daemon::config::{Config, Flags};
use fleetd_shared::{logging, process};

pub async fn run(flags: Flags) -> Result<()> {
    logging::init(log::LevelFilter::Info);
    let stop = process::stop_signal()?;
    let server = fleetd_daemon::start(Config::load(flags)?).await?;
    process::report_ready();
    stop.await;
    server.stop().await;
    Ok(())
}
