fn main() -> std::process::ExitCode {
    fleetd::main()
}
