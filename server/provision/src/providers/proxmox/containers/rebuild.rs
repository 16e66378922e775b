//! Gives a container a new root in place. Its id and its mounts stay, and with them all that refers to it.
//!
//! Proxmox unpacks a template only into a new container, and moves no root from one container to another. So the new
//! root is made in a scratch container, and goes from a mount point there to a mount point here.

use fleetd_shared::units::{MIB, Size};
use reqwest::Method;

use super::super::Proxmox;
use super::super::config::Config;
use super::super::observe::Located;
use super::super::rebuild::template_copy;
use super::super::writes::Writes;
use super::mounts::{Mount, ROOT, SPARE};
use super::volumes::keys_at;
use crate::providers::ProviderError::Failed;
use crate::providers::{Result, StepInput};
use crate::vm::{Container, Disk, IdMap, NESTING, Noted, Vm};

const SPARE_PATH: &str = "/fleetd-rebuild";
/// The scratch container's second volume, which is its root once the real one has gone.
const PLACEHOLDER: Size = Size(128 * MIB);

/// The root and a mount point change volumes in one write, so that neither is ever without one.
fn swap_root_with(config: &Config, key: &str) -> Result<Writes> {
    let root = Mount::root_of(config)?;
    let other = Mount::at(config, key).ok_or_else(|| Failed(format!("Proxmox has not made {key}; apply again")))?;
    let mut writes = Writes::of(key, other.clone().with_volume_of(&root));
    writes.set(ROOT, root.with_volume_of(&other));
    Ok(writes)
}

impl Proxmox {
    pub(super) async fn retire_root(&self, vm: &mut Vm, input: &StepInput) -> Result<()> {
        self.stop(vm, input.force).await?;
        let located = self.finish_erasing(self.at_rest(self.ours(vm).await?).await?).await?;
        // They hold the old system, whose volume cannot be erased while they do.
        let mut located = self.delete_all_snapshots(located).await?;
        located = self.attach_noted_volumes(located, vm).await?;
        vm.noted = Noted { old_system: [Mount::root_of(&located.config)?.volume().into()].into(), ..Noted::default() };
        let mut keys = keys_at(&located.config, &input.dropped.disks);
        // An earlier rebuild has left a system there.
        keys.extend(has_spare_root(&located.config)?.then(|| SPARE.into()));
        located = self.erase_volumes(located, keys).await?;
        if vm.spec.container.as_ref().is_some_and(|container| !container.id_map.is_empty()) {
            self.write_id_map(&located, vm, &IdMap::default(), input).await?;
        }
        Ok(())
    }

    pub(super) async fn replace_root(&self, vm: &mut Vm, input: &StepInput) -> Result<()> {
        let node = self.ours(vm).await?.node;
        self.client.wait_out(&node, &["vzcreate", "move_volume"]).await?;
        let mut located = self.finish_erasing(self.at_rest(self.ours(vm).await?).await?).await?;
        if vm.noted.old_system.contains(Mount::root_of(&located.config)?.volume()) {
            if self.is_running(&located).await? || located.in_force.is_protected() {
                return Err(Failed(
                    "someone has started or protected the container, whose system is being replaced; undo that in Proxmox".into(),
                ));
            }
            if !has_spare_root(&located.config)? {
                located = self.bring_in_new_root(located, vm, input).await?;
            }
            let writes = swap_root_with(&located.config, SPARE)?;
            located = self.change(located, writes).await?;
        }
        self.remove_template_copy(vm).await?;
        let is_old =
            Mount::at(&located.in_force, SPARE).is_some_and(|mount| vm.noted.old_system.contains(mount.volume()));
        self.erase_volumes(located, Vec::from_iter(is_old.then(|| SPARE.into()))).await?;
        vm.noted = Noted::default();
        Ok(())
    }

    async fn bring_in_new_root(&self, located: Located, vm: &Vm, input: &StepInput) -> Result<Located> {
        self.remove_template_copy(vm).await?;
        let mut scratch = template_copy(vm);
        // Proxmox warns of one that lacks `nesting`.
        let is_privileged = located.config.get("unprivileged") != Some("1");
        scratch.spec.container =
            Some(Container { is_privileged, features: [(NESTING.into(), true)].into(), ..Container::default() });
        let mut placeholder = Disk::of_size(PLACEHOLDER);
        placeholder.options.storage = Some(self.first_storage(&vm.spec).into());
        scratch.spec.disks = [(SPARE_PATH.into(), placeholder)].into();
        let source = self.make_template_copy(&mut scratch, input).await?;
        let writes = swap_root_with(&source.config, "mp0")?;
        let source = self.change(source, writes).await?;

        // Proxmox sets a system up at each start by what these say it is.
        let mut writes = Writes::default();
        for (key, value) in ["ostype", "arch"].into_iter().filter_map(|key| Some((key, source.config.get(key)?))) {
            writes.set_if_changed(&located.config, key, value);
        }
        let located = self.change(located, writes).await?;
        let mut parameters =
            vec![("volume", "mp0".into()), ("target-vmid", located.vmid.to_string()), ("target-volume", SPARE.into())];
        parameters.extend(source.digest());
        parameters.extend(located.digest().map(|(_, digest)| ("target-digest", digest)));
        self.client.run(Method::POST, &format!("{}/move_volume", source.path), &parameters).await?;
        self.read_again(located).await
    }
}

/// It fails if someone else uses the spare mount point, whose volume must not be taken for a system.
fn has_spare_root(config: &Config) -> Result<bool> {
    match Mount::at(config, SPARE) {
        Some(mount) if mount.path() != SPARE_PATH => Err(Failed(format!(
            "a rebuild needs the mount point {SPARE}; give {} another number in Proxmox",
            mount.path()
        ))),
        spare => Ok(spare.is_some()),
    }
}
