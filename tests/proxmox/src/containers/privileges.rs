//! What anyone but `root@pam` may write to a container's configuration. A token of root's is not root.

use crate::http::Refusal;
use crate::permissions::Subject;
use crate::privileges::{check_tags, check_volume};
use crate::properties::{is_among, is_mount, is_nic, is_numbered, new_size, options, storage_of, volume_of};
use crate::volumes::owner;
use crate::{Cluster, Values};

use super::mounts::type_of;

pub(super) struct Writer<'a> {
    pub cluster: &'a Cluster,
    pub subject: Subject<'a>,
    /// Without what is pending. Empty for a new container.
    pub current: &'a Values,
    pub is_unprivileged: bool,
}

fn only_root(what: &str) -> Refusal {
    Refusal::forbidden(format!("{what} is only allowed for root@pam"))
}

impl Writer<'_> {
    /// `new` is `None` for a deletion.
    pub fn check(&self, key: &str, new: Option<&str>) -> Result<(), Refusal> {
        let old = self.current.get(key).map(String::as_str);
        match key {
            _ if is_among("cores cpulimit cpuunits", key) => self.require("VM.Config.CPU"),
            _ if is_among("memory swap", key) => self.require("VM.Config.Memory"),
            _ if is_among("hostname nameserver searchdomain", key) => self.require("VM.Config.Network"),
            _ if is_nic(key) => {
                self.require("VM.Config.Network")?;
                old.into_iter().chain(new).try_for_each(|nic| self.cluster.require_bridge(nic))
            }
            _ if is_mount(key) => {
                self.require("VM.Config.Disk")?;
                new.map_or(Ok(()), |mount| self.check_mount(mount))
            }
            _ if is_numbered(key, "dev") => Err(only_root("configuring device passthrough")),
            "hookscript" => Err(only_root("changing the hookscript")),
            "features" => self.check_features(old.unwrap_or_default(), new.unwrap_or_default()),
            "tags" => check_tags(self.cluster, self.subject.vmid, old.unwrap_or_default(), new.unwrap_or_default()),
            _ => self.require("VM.Config.Options"),
        }
    }

    fn require(&self, privilege: &str) -> Result<(), Refusal> {
        self.subject.require(self.cluster, privilege)
    }

    fn check_mount(&self, mount: &str) -> Result<(), Refusal> {
        let Some(storage) = storage_of(mount) else {
            return Err(only_root(&format!("mount point type {}", type_of(mount))));
        };
        if new_size(mount).is_some() {
            return self.cluster.require_space(storage);
        }
        let volume = volume_of(mount);
        if owner(volume).is_none() {
            return Err(format!("unable to use volume {volume} - content type needs to be 'rootdir'").into());
        }
        check_volume(self.cluster, self.subject.vmid, volume)
    }

    /// Even `keyctl=0` differs from no `keyctl`. Flags that root has set may be sent again as they are.
    fn check_features(&self, old: &str, new: &str) -> Result<(), Refusal> {
        if !self.is_unprivileged {
            return Err(only_root("changing feature flags for privileged container"));
        }
        let [mut old, mut new] = [old, new].map(options);
        let changes_nesting = old.remove("nesting") != new.remove("nesting");
        if old != new {
            return Err(only_root("changing feature flags (except nesting)"));
        }
        if changes_nesting { self.require("VM.Allocate") } else { Ok(()) }
    }
}
