//! `cloud_init.*` and `disk.grow`: what the server asks of the inside of its VMs.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Functions;
use crate::arguments::Arguments;
use crate::host::disks::{self, Wanted};
use crate::host::{Host, cloud_init};

pub(super) const FUNCTIONS: Functions =
    &[("cloud_init.errors", |host, _| Ok(cloud_init::first_boot_errors(host)?.into())), ("disk.grow", grow)];

/// The arguments are the sizes that the disks have been given. With none, it is the boot disk at whatever size it has.
fn grow(host: &Host, arguments: &Arguments<'_>) -> Result<Value> {
    let bytes = |size: &Value| size.as_u64().with_context(|| format!("{size} is not a size in bytes"));
    let further: Vec<u64> = arguments.items("further").iter().map(bytes).collect::<Result<_>>()?;
    ensure!(
        host.container().is_none() || arguments.get("boot").is_some() || !further.is_empty(),
        "a container's disks are grown by its host, file systems included; raise the size in the fleet file"
    );
    let boot = arguments.get("boot").map(bytes).transpose()?.or(further.is_empty().then_some(0));
    let report = disks::grow(host, &Wanted { boot, further })?;
    Ok(json!({"grown": report.grown, "left": report.left}))
}
