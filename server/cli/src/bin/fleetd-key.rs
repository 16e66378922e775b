fn main() -> std::process::ExitCode {
    fleetd::key_main()
}
