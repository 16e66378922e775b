//! The lab's containers behave as Proxmox's do. fleetd creates none of these.

use proxmox_stand_in::StandIn;

use crate::harness::{Ran, read, wait_for, write};
use crate::lab::container_site;

const BOOTED: &str = "until systemctl is-system-running 2>&1 | grep -qE 'running|degraded'; do sleep 0.1; done";

fn create(proxmox: &StandIn, vmid: u32, package: &str, settings: &str) {
    let template =
        proxmox.with(|cluster| cluster.appliances.clone()).into_iter().find(|name| name.starts_with(package));
    let template = template.unwrap();
    proxmox.run(&format!("POST aplinfo?storage=local&template={template}")).unwrap();
    let nic = format!("name=eth0,bridge=br0,ip=192.0.2.{vmid}/24,gw=192.0.2.1");
    let usual = format!("ostemplate=local:vztmpl/{template}&rootfs=local-lvm:2&net0={nic}&features=nesting=1&start=1");
    proxmox.run(&format!("POST lxc?vmid={vmid}&{usual}&{settings}")).unwrap();
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_a_real_container_follows_its_configuration() {
    let (site, node) = container_site();
    let (proxmox, inside) = (&site.proxmox, |script: &str| node.inside(100, script));
    let ok = |request: &str| proxmox.run(request).unwrap();
    create(proxmox, 100, "debian-13", "hostname=box&cores=1&memory=300&cmode=shell&mp0=local-lvm:1,mp=/data");

    let mut console = proxmox.open_console(100).unwrap();
    console.read_until("root@box").unwrap();
    console.type_in("kept=$((6*7)); echo set$kept\n").unwrap();
    console.read_until("set42").unwrap();
    drop(console);
    let mut console = proxmox.open_console(100).unwrap();
    console.read_until("\x1b[H\x1b[J").unwrap();
    console.type_in("echo still$kept; exit\n").unwrap();
    console.read_until("still42").unwrap();

    inside(BOOTED);
    assert_eq!(inside("systemctl --failed --plain --no-legend; systemd-detect-virt; nproc"), "lxc\n1");
    assert_eq!(
        inside("head -n 1 /proc/meminfo | tr -dc 0-9; echo; xargs </proc/self/uid_map"),
        "307200\n0 100000 65536"
    );
    assert_eq!(inside("hostname -f; grep nameserver /etc/resolv.conf"), "box.node.example\nnameserver 192.0.2.1");
    inside("apt-get update -qq; apt-get install -y -qq prometheus-node-exporter");

    // All of this is hot-plugged, but for the name server and the console's mode.
    node.shell("mkdir /srv/media; echo film >/srv/media/a").exits(0);
    ok("POST lxc/100/snapshot?snapname=before");
    node.shell("pct set 100 --mp1 /srv/media,mp=/media,ro=1 --dev0 /dev/fuse,gid=44").exits(0);
    ok("PUT lxc/100/config?memory=400&net0=name=eth0,bridge=br0,ip=192.0.2.99/24&nameserver=192.0.2.53&delete=cmode");
    let attached = "cat /media/a; ! touch /media/b; stat -c '%F %g' /dev/fuse; hostname -I | cut -d' ' -f1";
    assert_eq!(inside(attached), "film\ncharacter special file 44\n192.0.2.99");
    assert_eq!(inside("head -n 1 /proc/meminfo | tr -dc 0-9"), "409600");

    inside("echo kept >/data/a; echo mine >/etc/hosts; touch /etc/.pve-ignore.hosts");
    node.shell("pct exec 100 -- reboot");
    wait_for("it has rebooted", || proxmox.with(|cluster| cluster.starts[&100]), |starts| *starts == 2);
    assert_eq!(inside(attached), "film\ncharacter special file 44\n192.0.2.99");
    assert_eq!(inside("cat /data/a /etc/hosts; grep nameserver /etc/resolv.conf"), "kept\nmine\nnameserver 192.0.2.53");
    inside(BOOTED);
    proxmox.open_console(100).unwrap().read_until("box login:").unwrap();

    ok("POST lxc/100/snapshot/before/rollback");
    let maps = "lxc.idmap: u 0 100000 65534\\nlxc.idmap: u 65534 1000 1\\nlxc.idmap: g 0 100000 65536";
    node.shell(&format!("flock /run/lock/lxc/pve-config-100.lock sed -i '1i {maps}' /etc/pve/lxc/100.conf")).exits(0);
    assert!(proxmox.run("POST lxc/100/status/start").unwrap_err().contains("not allowed"));
    node.shell("echo root:1000:1 >>/etc/subuid").exits(0);
    ok("POST lxc/100/status/start");
    assert_eq!(inside("ls /data; tail -n 1 /proc/self/uid_map | xargs; echo again >/data/a"), "65534 1000 1");
    ok("POST lxc/100/status/shutdown");

    create(proxmox, 101, "debian-12", "mp0=local-lvm:1,mp=/x");
    node.inside(101, BOOTED);
    ok("POST lxc/101/status/stop");
    ok("PUT lxc/101/config?rootfs=local-lvm:vm-101-disk-1&mp0=local-lvm:vm-101-disk-0,mp=/x");
    ok("POST lxc/101/move_volume?volume=mp0&target-vmid=100&target-volume=mp1");
    ok("PUT lxc/100/config?rootfs=local-lvm:vm-100-disk-2&delete=mp1");
    ok("POST lxc/100/status/start");
    assert_eq!(inside("cat /data/a; cut -d. -f1 /etc/debian_version"), "again\n12");
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_the_nodes_sshd_and_agent_reach_a_container_through_pct() {
    let (site, node) = container_site();
    let (fleet, proxmox) = (&site.fleet, &site.proxmox);
    create(proxmox, 100, "alpine", "hostname=small");

    let _sshd = node.start_sshd(fleet);
    let key = fleet.path("key").display().to_string();
    Ran::of(&mut fleet.command("ssh-keygen", &["-q", "-t", "ed25519", "-N", "", "-f", &key]), "").exits(0);
    write(&node.authorized_keys(), read(&fleet.path("key.pub")));
    let mut ssh =
        fleet.command("ssh", &["-Fnone", "-i", &key, "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]);
    Ran::of(ssh.args(["root@192.0.2.1", "pct exec 100 -- sh"]), "cat /etc/os-release; exit 3")
        .exits(3)
        .says("ID=alpine");

    fleet.write_states("");
    fleet.write("vms/all.yaml", "hosts: {pve-01: {}}");
    fleet.ok(&["publish"]);
    let _agent = node.start_agent(fleet);
    assert_eq!(crate::lab::shell(fleet, "pve-01", "hostname; pct exec 100 -- hostname"), "pve-01\nsmall");

    proxmox.run("POST lxc/100/status/shutdown").unwrap();
    assert!(proxmox.with(|cluster| cluster.power_cuts.is_empty() && !cluster.containers[&100].running));
}
