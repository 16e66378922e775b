//! The files that Proxmox writes each time it starts a container.

use serde_json::{Value, json};

use super::{Machine, state};

const HOSTS: &str =
    "# --- BEGIN PVE ---\n127.0.0.1 localhost.localnet localhost\n192.0.2.5 web.lab web\n# --- END PVE ---\n";
const RESOLVER: &str = "# --- BEGIN PVE ---\nnameserver 192.0.2.1\n# --- END PVE ---\n";
const FILES: [(&str, &str); 3] = [("/etc/hosts", HOSTS), ("/etc/resolv.conf", RESOLVER), ("/etc/hostname", "web\n")];

fn container() -> Machine {
    let machine = Machine::new();
    machine.write("/run/systemd/container", "lxc\n");
    for (path, text) in FILES {
        machine.write(path, text);
    }
    machine
}

fn marks(machine: &Machine) -> Vec<String> {
    let names = crate::host::glob::names(&machine.host.path("/etc")).unwrap();
    names.iter().filter_map(|name| name.strip_prefix(".pve-ignore.")).map(String::from).collect()
}

#[test]
fn entries_go_outside_the_section_of_proxmox() {
    let machine = container();
    let host = |name: &str, ip: &str| {
        let mut state = state("host.present", &json!({"name": name, "ip": ip}));
        state.id = name.into();
        state
    };
    let states = [
        host("web", "192.0.2.5"),
        host("shop", "192.0.2.5"),
        host("cache", "127.0.0.1"),
        state("file.append", &json!({"name": "/etc/resolv.conf", "text": "options rotate"})),
        state("file.managed", &json!({"name": "/etc/hostname", "contents": "web"})),
        state("file.managed", &json!({"name": "/etc/hosts", "mode": "0644"})),
    ];
    assert!(machine.apply(&states) && !machine.apply(&states));
    assert_eq!(machine.read("/etc/hosts"), format!("{HOSTS}192.0.2.5\t\tshop\n127.0.0.1\t\tlocalhost cache\n"));
    assert_eq!(machine.read("/etc/resolv.conf"), format!("{RESOLVER}options rotate\n"));
    assert_eq!(marks(&machine), [""; 0]);
}

#[test]
fn a_change_that_proxmox_would_undo_is_refused() {
    let cases: [(&str, Value, &str); 5] = [
        ("host.absent", json!({"name": "web", "ip": "192.0.2.5"}), "name and address"),
        ("host.present", json!({"name": "web", "ip": "192.0.2.6", "clean": true}), "name and address"),
        ("file.replace", json!({"name": "/etc/resolv.conf", "pattern": "2.1", "repl": "2.2"}), "`dns`"),
        ("file.managed", json!({"name": "/etc/hostname", "contents": "shop"}), "rename it"),
        ("file.replace", json!({"name": "/etc/hostname", "pattern": "web", "repl": "shop"}), "rename it"),
    ];
    for (function, arguments, next_step) in cases {
        let (machine, states) = (container(), [state(function, &arguments)]);
        for test in [true, false] {
            let outcome = machine.run(&states, test).remove(0);
            assert!(outcome.result == Some(false) && outcome.comment.contains(next_step), "{}", outcome.comment);
        }
        assert!(FILES.iter().all(|(path, text)| machine.read(path) == *text) && marks(&machine).is_empty());

        std::fs::remove_file(machine.host.path("/run/systemd/container")).unwrap();
        assert!(machine.apply(&states), "{function} works on a VM");
    }
}

#[test]
fn a_whole_file_is_taken_over_from_proxmox() {
    let machine = container();
    machine.write("/usr/share/zoneinfo/Europe/Paris", "");
    let states = [
        // It is as declared already, and the next start could still change it.
        state("file.managed", &json!({"name": "/etc/hosts", "contents": HOSTS})),
        state("file.managed", &json!({"name": "/etc/resolv.conf", "contents": "nameserver 192.0.2.9"})),
        state("timezone.system", &json!({"name": "Europe/Paris"})),
        state("file.managed", &json!({"name": "/etc/.pve-ignore.hostname"})),
        state("file.managed", &json!({"name": "/etc/hostname", "contents": "shop"})),
    ];
    let forecast = machine.run(&states, true);
    assert!(forecast.iter().all(|outcome| outcome.result.is_none()) && marks(&machine).is_empty());
    assert_eq!(forecast[0].changes["kept_from_proxmox"], json!(["/etc/.pve-ignore.hosts"]));

    assert!(machine.apply(&states) && !machine.apply(&states));
    let mut marks = marks(&machine);
    marks.sort();
    assert_eq!(marks, ["hostname", "hosts", "localtime", "resolv.conf", "timezone"]);
    assert_eq!(machine.read("/etc/resolv.conf"), "nameserver 192.0.2.9\n");
}
