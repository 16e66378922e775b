//! What a new container needs, and the request that makes it.

use fleetd_shared::units::{GIB, Size};

use super::super::Proxmox;
use super::mounts::{Mount, MountPoints, ROOT, lies_in_bind};
use super::root;
use crate::providers::ProviderError::Failed;
use crate::providers::{Result, StepInput};
use crate::vm::{Container, NESTING, Vm};

/// As in Proxmox's own form.
const DEFAULT_ROOT: Size = Size(8 * GIB);

impl Proxmox {
    /// What is missing on the node is found before there is a container.
    pub(super) async fn fetch_what_it_needs(&self, vm: &Vm, input: &StepInput) -> Result<()> {
        let node = vm.node.as_deref().unwrap_or_default();
        if vm.spec.container.as_ref().and_then(Container::field_for_root_at_creation).is_some() {
            root::check_sources(&self.required_shell(node, input).await?, node, &vm.spec).await?;
        }
        self.fetch_archive(node, &vm.spec, input).await
    }

    /// Its volumes are made with it, so that each gets what the template has at its path. Its bind mounts are not,
    /// since Proxmox would unpack the template into their sources.
    pub async fn container_recipe(&self, vm: &Vm, vmid: u32) -> Result<Vec<(String, String)>> {
        let (spec, node) = (&vm.spec, vm.node.as_deref().unwrap_or_default());
        let container = spec.container.clone().unwrap_or_default();
        let template = self.find_archive(node, spec).await?;
        let template = template.ok_or_else(|| Failed(format!("its template is no longer on {node}; apply again")))?;
        let root = Mount::allocation(self.first_storage(spec), spec.disk.unwrap_or(DEFAULT_ROOT));
        let mut parameters = vec![
            ("vmid".to_owned(), vmid.to_string()),
            ("ostemplate".into(), template),
            // Its default differs between releases, and it can never be changed.
            ("unprivileged".into(), u8::from(!container.is_privileged).to_string()),
            (ROOT.into(), root.with_options(&spec.boot_disk).to_string()),
        ];
        if !container.is_privileged && container.features_on().contains(NESTING) {
            parameters.push(("features".into(), format!("{NESTING}=1")));
        }
        let mut points = MountPoints::none();
        for (path, disk) in spec.disks.iter().filter(|(path, _)| !lies_in_bind(path, spec)) {
            let mount = self.new_volume(path, disk, self.first_storage(spec));
            parameters.push((points.add(&mount, None)?, mount.to_string()));
        }
        Ok(parameters)
    }
}
