//! libvirt, through `virsh`.

use super::*;
use crate::fleet::LibvirtSite;
use crate::vm::FleetId;

pub struct Libvirt;

impl Libvirt {
    pub fn new(_: LibvirtSite, _: FleetId, _: SshKey, _: PathBuf) -> Self {
        Self
    }
}

fn lacking<T>() -> Result<T> {
    Err(ProviderError::Failed("libvirt is not supported yet".into()))
}

#[async_trait]
impl Provider for Libvirt {
    async fn survey(&self, _: &[&Vm], _: &BTreeSet<&str>) -> Result<Survey> {
        lacking()
    }
    async fn take(&self, _: Step, _: &mut Vm, _: &StepInput) -> Result<()> {
        lacking()
    }
    async fn inspect(&self, _: &Stranger) -> Result<Settings> {
        lacking()
    }
    async fn addresses(&self, _: &Vm) -> Result<Vec<IpAddr>> {
        lacking()
    }
    async fn networks(&self, _: &[OwnNetwork], _: bool) -> Result<Vec<String>> {
        lacking()
    }
    async fn examine(&self, _: &[&VmSpec], _: &[OwnNetwork]) -> Examination {
        Examination::default()
    }
}
