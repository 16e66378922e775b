//! Changes a domain in place: first its lasting definition, and then the running guest.

use super::Libvirt;
use super::definition::Revision;
use super::settings::Located;
use crate::providers::ProviderError::Failed;
use crate::providers::{Result, StepInput};
use crate::vm::Vm;

impl Libvirt {
    pub(super) async fn configure(&self, vm: &mut Vm, input: &StepInput) -> Result<()> {
        let StepInput { wanted, dropped, .. } = input;
        let located = self.finish_move(vm, self.ours(vm).await?).await?;
        let located = self.erase_disks(vm, located, &dropped.disks).await?;
        let located = self.move_disks(vm, located, wanted).await?;
        let mut located = self.change_cdrom(vm, located, input).await?;
        let (volumes, networks) = (&self.new_volumes(vm, &located, wanted).await?, &self.network_names().await?);
        let revision = Revision { fleet: &self.fleet, vm, wanted, dropped, volumes, networks };
        if let Some(xml) = revision.of(&located.lasting)? {
            self.define(&xml).await?;
            located = self.ours(vm).await?;
        }
        let Located { lasting, live, .. } = &located;
        if wanted.memory.is_some_and(|memory| Some(memory) != lasting.memory) {
            return Err(Failed(
                "libvirt takes this VM's memory from its NUMA cells; change those, or ignore `memory`".into(),
            ));
        }
        if let Some(starts) = wanted.start_at_boot
            && starts != self.starts_at_boot().await?.contains(&lasting.uuid)
        {
            let flag: &[&str] = if starts { &[] } else { &["--disable"] };
            self.virsh.run(&[&["autostart", "--domain", &lasting.uuid], flag].concat()).await?;
        }
        self.grow_disks(&located, wanted).await?;
        if !live.is_running {
            return self.catch_up_name(lasting).await;
        }
        if let Err(error) = self.catch_up(vm, &located).await {
            vm.warning = Some(format!("a device waits for a restart, because {error}"));
        }
        Ok(())
    }
}
