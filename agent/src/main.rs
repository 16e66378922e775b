use std::process::ExitCode;

use clap::Parser;

/// The fleetd agent: links this machine to its server, applies its states and reports its services.
#[derive(Parser)]
#[command(name = "fleetd-agent", version)]
struct Command {
    #[command(flatten)]
    flags: fleetd_agent::Flags,
}

fn main() -> ExitCode {
    fleetd_agent::main(Command::parse().flags, None)
}
