//! Runs the stand-in by itself, for trying fleetd by hand. Its VMs have no guests.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Parser;
use proxmox_stand_in::{NoGuests, PASSWORD, StandIn, TOKEN, Version};

#[derive(Parser)]
struct Args {
    /// Stands for /var/lib/vz
    storage: PathBuf,
    /// With port 0, a free one is chosen and printed
    #[arg(long, default_value = "127.0.0.1:8006")]
    listen: SocketAddr,
    /// The major version of Proxmox VE to play
    #[arg(long, default_value = "9", value_parser = ["8", "9"])]
    version: String,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let stand_in = StandIn::start(args.listen, args.storage, Box::new(NoGuests))?;
    stand_in.with(|cluster| cluster.version = if args.version == "8" { Version::Pve8 } else { Version::Pve9 });
    println!("url: {}\ntoken: {TOKEN}\npassword: {PASSWORD}\nfingerprint: {}", stand_in.url(), stand_in.fingerprint());
    loop {
        std::thread::park();
    }
}
