//! Runs the stand-in by itself, for trying fleetd by hand. Its VMs have no guests.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Parser;
use proxmox_stand_in::{NoGuests, StandIn, TOKEN};

#[derive(Parser)]
struct Args {
    /// Stands for /var/lib/vz
    storage: PathBuf,
    #[arg(long, default_value = "127.0.0.1:8006")]
    listen: SocketAddr,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let stand_in = StandIn::start(args.listen, args.storage, Box::new(NoGuests))?;
    println!("url: {}\ntoken: {TOKEN}\nfingerprint: {}", stand_in.url(), stand_in.fingerprint());
    loop {
        std::thread::park();
    }
}
