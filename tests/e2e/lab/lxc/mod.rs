//! Real LXC containers behind the Proxmox stand-in. LXC sets their static addresses; there is no DHCP, no VLAN, no limit
//! on swap or on a volume's size, and no AppArmor.

mod config;
mod node;
mod setup;
mod tests;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use proxmox_stand_in::{ContainerBoot, ContainerExit, Containers, Values};

use self::config::home;
pub use self::node::Node;
use self::setup::Etc;
use crate::harness::{Process, wait_for, write};

pub struct Lxc {
    node: Arc<Node>,
    /// The line that a new Debian gets in its `sources.list`.
    apt_source: String,
    started: Mutex<HashMap<u32, Started>>,
}

#[derive(Clone)]
struct Started {
    boot: ContainerBoot,
    exit: Arc<OnceLock<ContainerExit>>,
}

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// The part of the lab's cache that stands for the container's template.
fn template(boot: &ContainerBoot) -> Result<&'static str, String> {
    match boot.config.get("ostype").map(String::as_str) {
        _ if boot.template.starts_with("alpine") => Ok("lxc/alpine"),
        Some("alpine") if !boot.template.starts_with("debian") => Ok("lxc/alpine"),
        Some(other) if other != "debian" && !boot.template.starts_with("debian") => {
            Err(format!("the lab has no root for {other}"))
        }
        _ => Ok(match (boot.template.contains("debian-12"), config::is_unprivileged(boot)) {
            (true, true) => "lxc/debian12",
            (true, false) => "debian12",
            (false, true) => "lxc/debian13",
            (false, false) => "debian13",
        }),
    }
}

impl Lxc {
    pub fn new(node: Arc<Node>, apt_source: String) -> Self {
        Self { node, apt_source, started: Mutex::default() }
    }

    fn run(&self, script: &str) -> Result<(), String> {
        let ran = self.node.shell(&format!("set -e\n{script}"));
        if ran.code == Some(0) { Ok(()) } else { Err(ran.stderr) }
    }

    fn started(&self, vmid: u32) -> Option<Started> {
        self.started.lock().unwrap().get(&vmid).cloned()
    }

    /// Its files are in `data`, and each snapshot is a copy of that.
    fn volume(&self, identity: &str) -> PathBuf {
        self.node.folder.join("volumes").join(identity.replace([':', '/'], "-"))
    }

    /// A new volume belongs to the container's root.
    fn files_of(&self, boot: &ContainerBoot, identity: &str) -> String {
        let (files, (user, group)) = (self.volume(identity).join("data"), config::on_node(boot, 0, 0));
        if !files.exists() {
            std::fs::create_dir_all(&files).unwrap();
            std::os::unix::fs::chown(&files, Some(user), Some(group)).unwrap();
        }
        files.display().to_string()
    }

    fn mount_root(&self, boot: &ContainerBoot, template: &str) -> Result<(), String> {
        let (home, identity) = (home(boot.vmid), boot.volumes.get("rootfs").ok_or("missing 'rootfs' configuration")?);
        let is_new = !self.volume(identity).join("data").exists();
        let files = self.files_of(boot, identity);
        self.run(&format!(
            "mkdir -p {home} {files}.work
             mount -t tmpfs -o mode=755 tmpfs {home}
             mkdir {home}/rootfs {home}/staged
             mount -t overlay overlay -o lowerdir=/run/lab/{template},upperdir={files},workdir={files}.work {home}/rootfs
             mount --bind --make-shared {home}/staged {home}/staged"
        ))?;
        let etc = Etc { folder: &self.node.path(format!("{home}/rootfs/etc")), owner: config::on_node(boot, 0, 0) };
        if is_new && template.contains("debian") {
            etc.put("apt/sources.list", &self.apt_source);
        }
        etc.set_up(boot);
        Ok(())
    }

    /// Puts the mount points and devices that `before` does not have into the folder `staged`, which the container sees
    /// even while it runs. Returns their keys, and where they belong inside.
    fn stage(&self, boot: &ContainerBoot, before: &Values) -> Result<Vec<(String, String)>, String> {
        let (staged, mut attachments) = (format!("{}/staged", home(boot.vmid)), Vec::new());
        for (key, mount) in boot.numbered("mp", "volume").into_iter().filter(|(key, _)| !before.contains_key(key)) {
            let source =
                boot.volumes.get(&key).map_or(mount["volume"].clone(), |identity| self.files_of(boot, identity));
            let access = if mount.get("ro").is_some_and(|flag| flag == "1") { "ro" } else { "rw" };
            self.run(&format!("mkdir {staged}/{key}; mount --bind -o {access} {} {staged}/{key}", quoted(&source)))?;
            attachments.push((key, mount["mp"].clone()));
        }
        for (key, device) in boot.numbered("dev", "path").into_iter().filter(|(key, _)| !before.contains_key(key)) {
            let id = |name| device.get(name).map_or(0, |id| id.parse().unwrap());
            let (user, group) = config::on_node(boot, id("uid"), id("gid"));
            let (path, mode) = (quoted(&device["path"]), device.get("mode").map_or("0660", String::as_str));
            self.run(&format!("cd {staged}; cp -RL {path} {key}; chown {user}:{group} {key}; chmod {mode} {key}"))?;
            attachments.push((key, device["path"].clone()));
        }
        Ok(attachments)
    }

    /// Returns once init has been started, as Proxmox does.
    fn launch(&self, boot: &ContainerBoot) -> Result<(), String> {
        let (vmid, home) = (boot.vmid, home(boot.vmid));
        // Its control groups go below the lane's, which are removed with the lane. Where there are further hierarchies,
        // LXC leaves an empty group in each.
        let script = format!(
            "for parent in {}; do mkdir -p $parent/lxc; echo $$ >$parent/lxc/cgroup.procs; done
             lxc-start --foreground -n {vmid} </dev/null
             test -e {home}/reboot; rebooted=$?
             umount --recursive --lazy {home}
             while IFS=: read -r _ kind own; do rmdir /sys/fs/cgroup/$kind$own/lxc.pivot; done </proc/self/cgroup 2>/dev/null
             exit $rebooted",
            std::env::var("FLEETD_LAB_CGROUPS").unwrap()
        );
        let log = self.node.folder.join(format!("{vmid}.log"));
        let mut lxc = Process::start(&mut self.node.command(&["sh", "-c", &script]), log.clone());
        let exit = Arc::new(OnceLock::new());
        self.started.lock().unwrap().insert(vmid, Started { boot: boot.clone(), exit: exit.clone() });
        let ended = exit.clone();
        std::thread::spawn(move || {
            let has_rebooted = lxc.child.wait().unwrap().success();
            ended.set(if has_rebooted { ContainerExit::Rebooted } else { ContainerExit::Halted })
        });
        let state = || self.node.shell(&format!("lxc-info -sH -n {vmid}")).stdout;
        wait_for("LXC has started or failed", state, |state| state.contains("RUNNING") || exit.get().is_some());
        exit.get().map_or(Ok(()), |_| Err(crate::harness::read(&log)))
    }

    /// A NIC that has changed in any way is replaced.
    fn replug(&self, boot: &ContainerBoot, before: &ContainerBoot) -> Result<(), String> {
        let (vmid, [old, new]) = (boot.vmid, [before, boot].map(|boot| boot.numbered("net", "name")));
        for (key, _) in old.iter().filter(|nic| !new.contains(nic)) {
            self.run(&format!("ip link delete {}", config::veth(vmid, key)))?;
        }
        for (key, nic) in new.iter().filter(|nic| !old.contains(nic)) {
            let (veth, name, mac, bridge) = (config::veth(vmid, key), &nic["name"], &nic["hwaddr"], &nic["bridge"]);
            let mut script = format!(
                "init=$(lxc-info -pH -n {vmid})
                 ip link add {veth} master {bridge} up type veth peer name {name} address {mac} netns $init
                 nsenter -t $init -n ip link set {name} up\n"
            );
            for (_, address, gateway) in config::addresses(nic) {
                script += &format!("nsenter -t $init -n ip address add {address} dev {name}\n");
                script.extend(
                    gateway.map(|gateway| format!("nsenter -t $init -n ip route replace default via {gateway}\n")),
                );
            }
            self.run(&script)?;
        }
        Ok(())
    }
}

impl Containers for Lxc {
    fn start(&self, boot: &ContainerBoot) -> Result<(), String> {
        let (home, template) = (home(boot.vmid), template(boot)?);
        let attachments = self.mount_root(boot, template).and_then(|()| self.stage(boot, &Values::new()));
        let attachments = attachments.inspect_err(|_| drop(self.run(&format!("umount --recursive {home}"))))?;
        write(&self.node.path(format!("{home}/config")), config::text(boot, template.contains("debian"), &attachments));
        self.launch(boot)
    }

    fn wait(&self, vmid: u32) -> ContainerExit {
        self.started(vmid).map_or(ContainerExit::Halted, |started| *started.exit.wait())
    }

    fn stop(&self, vmid: u32, gracefully: bool) {
        let Some(Started { exit, .. }) = self.started(vmid) else { return };
        // An init that has only just started does not hear the signal, so it is sent again.
        let stop = format!("lxc-stop -n {vmid} {}", if gracefully { "--nokill --timeout 1" } else { "--kill" });
        wait_for("the container is off", || exit.get().is_none().then(|| self.run(&stop)), Option::is_none);
    }

    fn update(&self, boot: &ContainerBoot) -> Result<(), String> {
        let vmid = boot.vmid;
        let Some(Started { boot: before, exit }) = self.started(vmid) else { return Ok(()) };
        for (file, value) in config::limits(boot).iter().filter(|limit| !config::limits(&before).contains(limit)) {
            self.run(&format!("lxc-cgroup -n {vmid} {file} {value}"))?;
        }
        for (key, path) in self.stage(boot, &before.config)? {
            let make = if key.starts_with("dev") { r#"mkdir -p "${0%/*}" && touch "$0""# } else { r#"mkdir -p "$0""# };
            let script = quoted(&format!(r#"{make} && mount --bind /dev/.staged/{key} "$0""#));
            self.run(&format!("lxc-attach -n {vmid} -- sh -c {script} {} </dev/null", quoted(&path)))?;
        }
        self.replug(boot, &before)?;
        self.started.lock().unwrap().insert(vmid, Started { boot: boot.clone(), exit });
        Ok(())
    }

    fn snapshot(&self, vmid: u32, volumes: &[String], name: &str) {
        // Both fail for a container that is off.
        let _ = self.run(&format!("lxc-freeze -n {vmid}"));
        for volume in volumes.iter().map(|identity| self.volume(identity)).filter(|volume| volume.exists()) {
            self.run(&format!("cd {}; rm -rf snapshot-{name}; cp -a data snapshot-{name}", volume.display())).unwrap();
        }
        let _ = self.run(&format!("lxc-unfreeze -n {vmid}"));
    }

    /// A volume that had not been used by then is new again.
    fn roll_back(&self, volume: &str, name: &str) {
        let volume = self.volume(volume).display().to_string();
        let saved = format!("{volume}/snapshot-{name}");
        self.run(&format!("rm -rf {volume}/data; ! test -d {saved} || cp -a {saved} {volume}/data")).unwrap();
    }

    fn attach(&self, vmid: u32, command: &[String]) -> Vec<String> {
        [&self.node.command_line(&["lxc-attach", "-n", &vmid.to_string(), "--keep-env", "--"]), command].concat()
    }

    fn console(&self, vmid: u32, mode: &str) -> Vec<String> {
        let program = match mode {
            "shell" => "lxc-attach --clear-env",
            "console" => "lxc-console -t 0 -e -1",
            _ => "lxc-console -e -1",
        };
        let line = format!("dtach -A /var/run/dtach/vzctlconsole{vmid} -r winch -z {program} -n {vmid}");
        self.node.command_line(&line.split(' ').collect::<Vec<_>>())
    }
}
