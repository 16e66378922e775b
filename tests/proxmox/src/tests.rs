//! The behaviour that needs a hand on the cluster. `clients` checks the rest through real clients.

mod console;
mod containers;
mod operations;

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::cluster::hex_digest;
use crate::{Boot, Effect, Guests, StandIn, Version, cloud_init};

struct Echo;

impl Guests for Echo {
    fn start(&self, _: &Boot) -> Result<(), String> {
        Ok(())
    }

    fn stop(&self, _: u32, _: bool) {}

    fn destroy(&self, _: u32) {}

    fn exec(&self, _: u32, command: &[String], input: &str) -> (i32, String) {
        (3, format!("{command:?} {input}"))
    }
}

fn in_both_versions(test: impl Fn(&StandIn)) {
    for version in [Version::Pve8, Version::Pve9] {
        let folder = tempfile::tempdir().unwrap();
        let pve = StandIn::start(([127, 0, 0, 1], 0).into(), folder.path().into(), Box::new(Echo)).unwrap();
        pve.with(|cluster| (cluster.version, cluster.task_time) = (version, Duration::ZERO));
        test(&pve);
    }
}

fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "gave up waiting");
        std::thread::yield_now();
    }
}

impl StandIn {
    #[track_caller]
    fn ok(&self, line: &str) -> Value {
        self.run(line).unwrap()
    }

    #[track_caller]
    fn fails(&self, line: &str, reason: &str) {
        let error = self.run(line).unwrap_err();
        assert!(error.contains(reason), "{error}");
    }

    fn volumes_of_100(&self) -> Vec<String> {
        self.with(|cluster| cluster.volumes()).into_iter().filter(|volume| volume.contains("-100-")).collect()
    }

    fn offer(&self, file: &[u8]) -> String {
        self.with(|cluster| cluster.urls.insert("https://images.example/a".into(), file.into()));
        "POST storage/local/download-url?url=https://images.example/a".into()
    }
}

#[test]
fn an_image_becomes_a_template() {
    in_both_versions(|pve| {
        let image = [b"QFI\xfb\0\0\0\x03".as_slice(), &[0; 16], &(2u64 << 30).to_be_bytes()].concat();
        let download = format!("{}&content=import&filename=a%2Bb", pve.offer(&image));
        let checksum = format!("checksum-algorithm=sha256&checksum={}", hex_digest(&ring::digest::SHA256, &image));
        pve.fails(&format!("{download}.img"), "wrong extension");
        pve.fails(&format!("{download}.qcow2&{checksum}0"), "checksum mismatch");
        pve.ok(&format!("{download}.qcow2"));
        pve.fails(&format!("{download}.qcow2"), "refusing to override");
        pve.ok(&format!("{download}.qcow2&{checksum}"));

        let create = "POST qemu?vmid=100&efidisk0=local-lvm:1&ide2=local-lvm:cloudinit&scsi0=local-lvm:0,import-from=";
        pve.fails(&format!("{create}local:import/other.qcow2"), "does not exist");
        assert!(pve.volumes_of_100().is_empty());
        pve.ok(&format!("{create}local:import/a_b.qcow2"));
        pve.ok("POST qemu/100/template");
        assert_eq!(pve.ok("GET qemu/100/config")["scsi0"], "local-lvm:base-100-disk-1,size=2G");
        pve.ok("POST qemu/100/clone?newid=101&pool=prod");
        assert_eq!(pve.ok("GET /pools?poolid=prod")[0]["members"][0]["vmid"], 101);
        pve.fails("PUT /pools?poolid=prod&vms=101", "already a pool member");
        pve.ok("PUT /pools?poolid=prod&vms=101&delete=1");
        pve.ok("DELETE qemu/101");
        pve.ok("DELETE qemu/100");
        pve.ok("DELETE storage/local/content/local:import/a_b.qcow2");
        assert_eq!(
            pve.with(|cluster| cluster.volumes()),
            ["local-lvm:base-9000-disk-0", "local-lvm:vm-9000-cloudinit"]
        );
    });
}

#[test]
fn a_disk_stays_until_it_is_erased_and_cold_changes_wait_for_a_start() {
    in_both_versions(|pve| {
        pve.ok("POST qemu/9000/clone?newid=100");
        pve.ok("POST qemu/100/status/start");
        pve.ok("POST qemu/100/config?scsi1=local-lvm:1");
        pve.ok("POST qemu/100/config?scsi1=local-lvm:8,ssd=on&cores=2&delete=ide2&cipassword=x");
        let config = pve.ok("GET qemu/100/config");
        assert_eq!(config["scsi1"], "local-lvm:vm-100-disk-2,size=8G,ssd=1");
        assert_eq!((&config["unused0"], &config["ide2"]), (&json!("local-lvm:vm-100-disk-1"), &Value::Null));
        assert_eq!(config["cipassword"], "**********");
        let pending = pve.ok("GET qemu/100/pending");
        assert!(pending.as_array().unwrap().contains(&json!({"key": "cores", "pending": 2})));
        assert!(pending.as_array().unwrap().iter().any(|entry| entry["key"] == "ide2" && entry["delete"] == 1));
        pve.fails("POST qemu/100/config?ide0=local-lvm:cloudinit", "already attached");
        pve.fails("PUT qemu/100/config?balloon=2048", "balloon value too large");
        pve.fails("PUT qemu/100/config?net1=virtio,bridge=nowhere", "hotplug problem");
        pve.ok("PUT qemu/100/config?revert=net1");
        assert_eq!(pve.volumes_of_100().len(), 4);
        pve.ok("PUT qemu/100/config?delete=unused0");
        pve.ok("POST qemu/100/status/reboot");
        assert_eq!(pve.volumes_of_100(), ["local-lvm:vm-100-disk-0", "local-lvm:vm-100-disk-2"]);
        assert_eq!(pve.with(|cluster| cluster.starts[&100]), 2);
    });
}

#[test]
fn a_killed_clone_leaves_a_stray_disk() {
    in_both_versions(|pve| {
        pve.with(|cluster| cluster.tripwire = Some((0, Effect::KillClone)));
        pve.fails("POST qemu/9000/clone?newid=100", "unexpected status");
        pve.with(|cluster| cluster.vm(100).unwrap().config.remove("lock"));
        pve.ok("DELETE qemu/100");
        assert_eq!(pve.ok("GET storage/local-lvm/content?vmid=100")[0]["volid"], "local-lvm:vm-100-disk-0");
        pve.ok("DELETE storage/local-lvm/content/vm-100-disk-0");
        assert!(pve.volumes_of_100().is_empty());
    });
}

#[test]
fn a_clone_that_cannot_lock_its_storage_removes_itself() {
    in_both_versions(|pve| {
        pve.with(|cluster| {
            cluster.storage_lock_wait = Duration::ZERO;
            cluster.file_locks.insert(("/var/lock/pve-manager/pve-storage-local-lvm".into(), Some("pve-01".into())));
        });
        pve.fails("POST qemu/9000/clone?newid=100", "pve-storage-local-lvm' - got timeout");
        assert_eq!(pve.ok("GET /cluster/nextid"), "100");
    });
}

#[test]
fn a_cidata_iso_is_the_seed_and_must_be_there_at_every_start() {
    let record = |sector: u8, length: u8, name: &str| {
        let mut record = [&[0; 33], name.as_bytes()].concat();
        (record[0], record[2], record[10], record[32]) = (record.len() as u8, sector, length, name.len() as u8);
        record
    };
    let mut image = vec![0; 20 * 2048];
    for (sector, offset, bytes) in [
        (16, 0, b"\x01CD001".to_vec()),
        (16, 40, format!("{:32}", "CIDATA").into()),
        (16, 156, record(17, 255, "\0")),
        (17, 0, [record(18, 4, "META-DATA;1"), record(19, 4, "USER-DATA.;1")].concat()),
        (18, 0, b"meta".to_vec()),
        (19, 0, b"user".to_vec()),
    ] {
        image[sector * 2048 + offset..][..bytes.len()].copy_from_slice(&bytes);
    }
    in_both_versions(|pve| {
        pve.ok(&format!("{}&content=iso&filename=seed.iso", pve.offer(&image)));
        pve.fails("POST qemu?vmid=100&ide2=local:iso/seed.iso", "media=cdrom");
        pve.ok("POST qemu?vmid=100&ide2=local:iso/seed.iso,media=cdrom&start=1");
        let boot = pve.with(|cluster| cloud_init::boot(cluster, 100, &cluster.vms[&100])).unwrap();
        let seed = boot.seed.unwrap();
        assert_eq!([seed.user_data, seed.meta_data, seed.network_config], ["user", "meta", ""]);
        assert_eq!(boot.seed_iso.as_ref(), Some(&image));
        pve.ok("DELETE storage/local/content/iso%2Fseed.iso");
        pve.fails("POST qemu/100/status/reboot", "'local:iso/seed.iso' does not exist");
        pve.ok("PUT qemu/100/config?ide2=none,media=cdrom");
        pve.ok("POST qemu/100/status/start");
    });
}

#[test]
fn the_guest_agent_answers_only_in_a_running_guest_that_has_one() {
    in_both_versions(|pve| {
        pve.ok("POST qemu?vmid=100");
        pve.fails("POST qemu/100/agent/ping", "No QEMU guest agent configured");
        pve.ok("PUT qemu/100/config?agent=enabled=1");
        pve.fails("POST qemu/100/agent/ping", "VM 100 is not running");
        pve.ok("POST qemu/100/status/start");
        pve.fails("POST qemu/100/agent/ping", "QEMU guest agent is not running");
        let interface = ("eth0".into(), "bc:24:11:00:00:01".into(), vec!["192.0.2.5".into()]);
        pve.with(|cluster| cluster.guest_interfaces.insert(100, vec![interface]));
        let interfaces = pve.ok("GET qemu/100/agent/network-get-interfaces");
        assert_eq!(interfaces["result"][0]["ip-addresses"][0]["ip-address"], "192.0.2.5");
        let pid = &pve.ok("POST qemu/100/agent/exec?command=sh&command=-s&input-data=id")["pid"];
        let status = || pve.ok(&format!("GET qemu/100/agent/exec-status?pid={pid}"));
        wait_until(|| status()["exited"] == 1);
        assert_eq!(status(), json!({"exited": 1, "exitcode": 3, "out-data": r#"["sh", "-s"] id"#}));

        let is_pve8 = pve.with(|cluster| cluster.version == Version::Pve8);
        assert_eq!(pve.ok("GET /access/permissions")["/"].get("VM.Monitor").is_some(), is_pve8);
        pve.with(|cluster| cluster.token.privileges.remove("VM.Monitor"));
        assert_eq!(pve.run("POST qemu/100/agent/ping").is_err(), is_pve8);
    });
}

#[test]
fn a_stubborn_guest_stops_only_by_force() {
    in_both_versions(|pve| {
        pve.with(|cluster| cluster.stubborn.insert(100));
        pve.ok("POST qemu?vmid=100&start=1");
        pve.fails("POST qemu/100/status/shutdown?timeout=1", "got timeout");
        pve.ok("POST qemu/100/status/shutdown?timeout=1&forceStop=1");
        pve.ok("POST qemu/100/status/start");
        let shutdown = pve.send("POST qemu/100/status/shutdown?timeout=9000").unwrap();
        wait_until(|| pve.with(|cluster| cluster.awaited_shutdowns.contains(&100)));
        pve.ok("POST qemu/100/status/stop?overrule-shutdown=1");
        assert_eq!(pve.wait_for_task(shutdown.as_str().unwrap()), "received interrupt");
        assert_eq!(pve.ok("GET qemu")[0]["status"], "stopped");
    });
}

#[test]
fn networks_are_staged_until_everyones_are_applied() {
    in_both_versions(|pve| {
        pve.ok("POST /cluster/sdn/zones?zone=fleetd&type=simple");
        pve.fails("POST /cluster/sdn/vnets?vnet=muchtoolong&zone=fleetd", "2 to 8");
        pve.ok("POST /cluster/sdn/vnets?vnet=lab&zone=fleetd&alias=the%20lab");
        pve.ok("POST /cluster/sdn/vnets/lab/subnets?subnet=10.0.0.0/24&type=subnet&gateway=10.0.0.1&snat=1");
        let vnet = &pve.ok("GET /cluster/sdn/vnets?pending=1")[0];
        assert_eq!((&vnet["state"], &vnet["pending"]["zone"]), (&json!("new"), &json!("fleetd")));
        pve.fails("POST qemu?vmid=100&net0=virtio,bridge=lab&start=1", "bridge 'lab' does not exist");
        pve.with(|cluster| cluster.stage_foreign_zone("other"));
        pve.ok("PUT /cluster/sdn");
        let subnet = "subnet 10.0.0.0/24 in lab gateway=10.0.0.1 snat=1";
        assert_eq!(pve.with(|cluster| cluster.sdn()), [subnet, "vnet lab in fleetd", "zone fleetd", "zone other"]);
        pve.ok("POST qemu/100/status/start");
        assert_eq!(
            pve.ok("GET sdn/zones/fleetd/content"),
            json!([{"vnet": "lab", "status": "available", "statusmsg": null}])
        );
        assert_eq!(pve.ok("GET network?type=any_bridge")[4]["iface"], "lab");

        let subnet = "/cluster/sdn/vnets/lab/subnets/fleetd-10.0.0.0-24";
        pve.fails(&format!("PUT {subnet}?gateway=10.0.1.1"), "not in the subnet");
        pve.ok(&format!("PUT {subnet}?gateway=10.0.0.2&delete=snat"));
        assert_eq!(
            pve.ok(&format!("GET {subnet}?pending=1"))["pending"],
            json!({"gateway": "10.0.0.2", "snat": "deleted"})
        );
        pve.fails("DELETE /cluster/sdn/vnets/lab", "is used by subnet");
        pve.ok(&format!("DELETE {subnet}"));
        assert_eq!(pve.ok("GET /cluster/sdn/vnets/lab/subnets?pending=1")[0]["state"], "deleted");
    });
}

#[test]
fn a_tripped_hang_holds_the_answer_of_a_request_that_took_effect() {
    in_both_versions(|pve| {
        pve.with(|cluster| cluster.tripwire = Some((1, Effect::Hang)));
        pve.ok("GET /version");
        std::thread::scope(|scope| {
            let client = scope.spawn(|| pve.send("PUT qemu/9000/config?cores=3"));
            wait_until(|| pve.with(|cluster| cluster.hanging));
            let seen = (pve.ok("GET qemu/9000/config")["cores"].clone(), client.is_finished());
            pve.with(|cluster| cluster.hanging = false);
            assert_eq!((seen, client.join().unwrap()), ((json!(3), false), Ok(Value::Null)));
        });
    });
}
