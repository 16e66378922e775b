//! What Proxmox lets only root set, and no token: bind mounts, devices, most features, and id maps.

use fleetd_shared::text::shell_quote;

use super::super::Proxmox;
use super::super::observe::Located;
use super::super::properties::Properties;
use super::super::shell::Shell;
use super::super::writes::Writes;
use super::mounts::{Mount, MountPoints};
use super::settings::{container, with_device, with_features};
use crate::providers::ProviderError::{Failed, Transient};
use crate::providers::proxmox::client::failure;
use crate::providers::{Result, StepInput};
use crate::vm::{Container, DiskOptions, IdMap, Vm, VmSpec};

/// At each start, these give a bind mount's source the owner and the mode of the folder that it is mounted on.
const REFUSE_BAD_RELEASES: &str = "case $(dpkg-query -W -f '${Version}' pve-container 2>/dev/null) in 6.0.19 | 6.1.0) \
    fail 'this release of pve-container changes the owner of what is bound; update the node' ;; esac\n";

/// The start of a script that acts on this container. It keeps the script from another of the same id, which the node
/// of another cluster may have.
pub(super) fn if_it_is(vm: &Vm, located: &Located) -> String {
    let (vmid, identity) = (located.vmid, shell_quote(vm.identity()));
    format!(
        "pct config {vmid} | grep -qF -- {identity} || fail 'this node does not have {located}, or has another of that id'\n"
    )
}

/// Proxmox would take a bind mount of anything, and then fail at every start.
pub(super) async fn check_sources(shell: &Shell<'_>, node: &str, spec: &VmSpec) -> Result<()> {
    match spec.container.as_ref().map(source_checks).filter(|checks| !checks.is_empty()) {
        Some(checks) => run(shell, node, &checks).await,
        None => Ok(()),
    }
}

fn source_checks(container: &Container) -> String {
    let check = |test: String, cause: String| format!("[ {test} ] || fail {}\n", shell_quote(&cause));
    let mut script = String::from(if container.binds.is_empty() { "" } else { REFUSE_BAD_RELEASES });
    for source in container.binds.values().map(|bind| &bind.source) {
        let word = shell_quote(source);
        script +=
            &check(format!("-d {word}"), format!("there is no folder {source}; make it there, or correct `bind`"));
        let has_link = format!("{source} leads through a link, which Proxmox refuses; bind the folder's real path");
        script += &check(format!("\"$(realpath {word})\" = {word}"), has_link);
    }
    for path in container.devices.keys() {
        script += &check(format!("-e {}", shell_quote(path)), format!("there is no device {path}; correct `devices`"));
    }
    script
}

async fn run(shell: &Shell<'_>, node: &str, script: &str) -> Result<()> {
    match shell.run(script, "").await? {
        ended if ended.code == 0 => Ok(()),
        // `pct` ends an error with its usage.
        ended => {
            Err(failure(format!("on {node}: {}", ended.output.trim().lines().take(3).collect::<Vec<_>>().join("; "))))
        }
    }
}

/// From `present` to `target`.
fn writes_between(located: &Located, present: &Container, target: &Container) -> Result<Writes> {
    let (config, mut writes) = (&located.config, Writes::default());
    match with_features(config.properties("features").unwrap_or_default(), target).to_string() {
        none if none.is_empty() => writes.delete(config, "features"),
        features => writes.set_if_changed(config, "features", features),
    }

    let mut points = MountPoints::of(config);
    for (key, _) in
        present.binds.keys().filter(|path| !target.binds.contains_key(*path)).filter_map(|it| points.get(it))
    {
        writes.delete(config, &key);
    }
    for (path, bind) in target.binds.iter().filter(|(path, bind)| present.binds.get(*path) != Some(bind)) {
        if let Some((key, mount)) = points.get(path).filter(|(_, mount)| mount.bind().is_some()) {
            writes.set(&key, mount.clone().with_bind(bind));
            continue;
        }
        // A replication job would fail at a mount that it cannot copy.
        let not_replicated = DiskOptions { replicate: Some(false), ..DiskOptions::default() };
        let mount = Mount::default().with_bind(bind).mounted_at(path).with_options(&not_replicated);
        writes.set(&points.add(&mount, Some(&located.in_force))?, mount);
    }

    let written = |path: &str| config.numbered("dev").find(|(_, device)| device.main("path") == Some(path));
    for (number, _) in
        present.devices.keys().filter(|path| !target.devices.contains_key(*path)).filter_map(|it| written(it))
    {
        writes.delete(config, &format!("dev{number}"));
    }
    let is_free = |key: &String| config.get(key).is_none() && located.in_force.get(key).is_none();
    let mut free = (0..).map(|number: usize| format!("dev{number}")).filter(is_free);
    for (path, device) in target.devices.iter().filter(|(path, device)| present.devices.get(*path) != Some(device)) {
        let (key, old) = match written(path) {
            Some((number, old)) => (format!("dev{number}"), old),
            None => (free.next().unwrap_or_default(), Properties::default()),
        };
        writes.set(&key, with_device(old, path, device));
    }
    Ok(writes)
}

/// Only for a container that has no snapshots, whose lines would be in the same file.
fn id_map_script(vmid: u32, map: &IdMap) -> String {
    let (mut script, mut lines) = (String::new(), String::new());
    for (kind, ranges, file) in [("u", &map.uid, "/etc/subuid"), ("g", &map.gid, "/etc/subgid")] {
        for grant in ranges.iter().map(|range| format!("root:{}:{}", range.on_node, range.count)) {
            script += &format!("grep -qsx {grant} {file} || echo {grant} >>{file}\n");
        }
        for range in IdMap::completed(ranges).iter().filter(|_| !map.is_empty()) {
            lines += &format!("lxc.idmap: {kind} {} {} {}\n", range.inside, range.on_node, range.count);
        }
    }
    let file = format!("/etc/pve/lxc/{vmid}.conf");
    let rewrite =
        format!("{{ printf %s \"$1\" && sed '/^lxc\\.idmap/d' {file}; }} >{file}.tmp.$$ && mv {file}.tmp.$$ {file}");
    let lock = format!("/run/lock/lxc/pve-config-{vmid}.lock");
    format!(
        "{script}mkdir -p /run/lock/lxc\nflock -w 30 {lock} sh -c {} - {}\n",
        shell_quote(&rewrite),
        shell_quote(&lines)
    )
}

impl Proxmox {
    /// The plan has seen that there is one, so a node's agent may only be on its way back.
    pub(super) async fn required_shell<'a>(&'a self, node: &str, input: &'a StepInput) -> Result<Shell<'a>> {
        let lack =
            format!("this takes root on {node}, whose agent is not connected; start it, or give the site `ssh: root`");
        self.shell_on(node, input).await?.ok_or(Transient(lack))
    }

    pub(super) async fn change_access_to_node(&self, located: Located, vm: &Vm, input: &StepInput) -> Result<Located> {
        let present = container(&located.config);
        let target = input.wanted.container.clone().unwrap_or_default().laid_over(&present, &input.dropped);
        let writes = writes_between(&located, &present, &target)?;
        if target.field_for_root(&present).is_none() {
            return self.change(located, writes).await;
        }
        let mut new = target;
        new.binds.retain(|path, bind| present.binds.get(path) != Some(bind));
        new.devices.retain(|path, _| !present.devices.contains_key(path));
        let arguments =
            writes.parameters(&located).into_iter().map(|(key, value)| format!(" --{key} {}", shell_quote(&value)));
        let command = format!("pct set {}{}", located.vmid, String::from_iter(arguments));
        let script = format!("{}{}{command}\n", if_it_is(vm, &located), source_checks(&new));
        run(&self.required_shell(&located.node, input).await?, &located.node, &script).await?;
        self.read_again(located).await
    }

    /// An empty map takes out the lines of an earlier one. The grants stay, since other containers may need them.
    pub(super) async fn write_id_map(&self, located: &Located, vm: &Vm, map: &IdMap, input: &StepInput) -> Result<()> {
        if located.config.get("parent").is_some() {
            return Err(Failed("its `id_map` cannot be set while it has a snapshot; delete that in Proxmox".into()));
        }
        let script = if_it_is(vm, located) + &id_map_script(located.vmid, map);
        run(&self.required_shell(&located.node, input).await?, &located.node, &script).await
    }
}
