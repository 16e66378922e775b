use std::process::Command;

fn refusal(config: &str, flags: &[&str]) -> String {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("agent.yaml"), config).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_fleetd-agent"))
        .arg("--config-dir")
        .arg(folder.path())
        .args(flags)
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(2));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn the_agent_does_not_run_without_a_server_key_to_pin() {
    assert!(refusal("", &["--server", "127.0.0.1:1"]).contains("--server-key"));
}

#[test]
fn a_mistake_in_its_settings_has_a_place_and_a_hint() {
    let said = refusal("\u{feff}server: 127.0.0.1\r\nserver_kee: x\r\n", &[]);
    assert!(said.contains("agent.yaml:2") && said.contains("did you mean `server-key`?"), "{said}");
}
