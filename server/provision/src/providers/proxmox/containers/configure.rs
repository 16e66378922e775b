//! Writes a container's settings: only what is declared and differs.

use fleetd_shared::units::MIB;

use super::super::Proxmox;
use super::super::config::Config;
use super::super::configure::{options, startup};
use super::super::observe::Located;
use super::super::writes::Writes;
use super::mounts::{MountPoints, lies_in_bind};
use super::{nics, settings, volumes};
use crate::providers::{Result, StepInput};
use crate::vm::{Container, Vm, VmSpec};

impl Proxmox {
    pub(super) async fn configure_container(&self, vm: &mut Vm, input: &StepInput) -> Result<()> {
        let StepInput { wanted, dropped, .. } = input;
        let mut located = self.finish_erasing(self.at_rest(self.ours(vm).await?).await?).await?;
        // A restore that failed halfway may have left a volume detached, which must not be made anew.
        if !vm.noted.disks.is_empty() {
            located = self.attach_noted_volumes(located, vm).await?;
            vm.noted.disks.clear();
        }
        let is_running = self.is_running(&located).await?;

        // Protection forbids every change to a mount point, so it goes off first and on last.
        let protects = wanted.options.get("protection").is_some_and(|flag| flag == "1");
        if protects && changes_mounts(&located.config, input) {
            located = self.unprotected(located).await?;
        }
        let mut writes = resources(&located.config, wanted);
        self.labels(vm, &located, wanted, dropped, &mut writes);
        startup(&located.config, wanted, &mut writes);
        writes.add(options(&located.config, wanted, |key| key != "protection" || !protects));
        writes.add(network(&located.config, vm, input, is_running));
        located = self.change(located, writes).await?;
        self.join_pool(&located, wanted).await?;
        // A mount comes after the one that it lies in, whichever of them is a volume.
        located = self.add_volumes(located, wanted, |path| !lies_in_bind(path, wanted)).await?;
        located = self.change_access_to_node(located, vm, input).await?;
        located = self.add_volumes(located, wanted, |_| true).await?;
        located = self.grow_volumes(located, wanted).await?;

        let waits_for_stop =
            !network(&located.config, vm, input, false).is_empty() || volumes::wait_for_stop(&located.config, input);
        if waits_for_stop && (!is_running || input.may_stop()) {
            located = self.change_while_off(vm, input).await?;
        }
        self.write(&located, options(&located.config, wanted, |key| key == "protection")).await
    }

    async fn change_while_off(&self, vm: &mut Vm, input: &StepInput) -> Result<Located> {
        self.stop(vm, input.force).await?;
        let located = self.ours(vm).await?;
        let writes = network(&located.config, vm, input, false);
        let located = self.change(located, writes).await?;
        self.change_stopped_volumes(located, input).await
    }
}

fn changes_mounts(config: &Config, input: &StepInput) -> bool {
    let (points, present) = (MountPoints::of(config), settings::container(config));
    let wanted = input.wanted.container.clone().unwrap_or_default();
    input.wanted.disks.keys().any(|path| points.get(path).is_none())
        || wanted.laid_over(&present, &input.dropped).binds != present.binds
        || volumes::wait_for_stop(config, input)
}

fn resources(config: &Config, wanted: &VmSpec) -> Writes {
    let present = settings(config);
    let swap = |container: Option<&Container>| Some(container?.swap?.0 / MIB);
    let numbers = [
        ("cores", wanted.cores.map(u64::from), present.cores.map(u64::from)),
        ("memory", wanted.memory.map(|size| size.0 / MIB), present.memory.map(|size| size.0 / MIB)),
        ("swap", swap(wanted.container.as_ref()), swap(present.container.as_ref())),
        ("onboot", wanted.start_at_boot.map(u64::from), present.start_at_boot.map(u64::from)),
    ];
    let mut writes = Writes::default();
    for (key, wanted, present) in numbers {
        wanted.into_iter().filter(|wanted| Some(*wanted) != present).for_each(|number| writes.set(key, number));
    }
    writes
}

fn network(config: &Config, vm: &Vm, StepInput { wanted, dropped, .. }: &StepInput, is_running: bool) -> Writes {
    let mut writes = Writes::default();
    for (number, nic) in wanted.nics.iter().enumerate() {
        let key = format!("net{number}");
        let written = match config.properties(&key) {
            Some(present) => nics::changed(present, nic, is_running),
            None => nics::new(number, &vm.mac(number), nic),
        };
        writes.set_if_changed(config, &key, written);
    }
    dropped.nics.iter().for_each(|number| writes.delete(config, &format!("net{number}")));
    wanted.name_servers().into_iter().for_each(|servers| writes.set_if_changed(config, "nameserver", servers));
    wanted.search_domain().into_iter().for_each(|domain| writes.set_if_changed(config, "searchdomain", domain));
    writes
}
