use clap::Parser;

fn main() -> std::process::ExitCode {
    fleetd_agent::main(fleetd_agent::Flags::parse(), None)
}
