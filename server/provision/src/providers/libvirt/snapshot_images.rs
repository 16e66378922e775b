//! Adds, deletes and reverts to a snapshot inside qcow2 images, and leaves the domain's definition alone.
//!
//! A running guest's QEMU does this for the images that it has open. For the others, libvirt runs `qemu-img` if it is
//! asked about a stopped domain that has them. That is the helper: a domain with only those disks, which never starts.

use serde_json::{Value, json};

use super::Libvirt;
use super::devices::Drive;
use super::domain::Domain;
use super::drives::new_disk;
use super::names::{helper_name, slots_on, uuid_from};
use super::settings::Located;
use super::snapshot_record::new_record;
use super::virsh::INPUT;
use super::volumes::about;
use crate::providers::ProviderError::Failed;
use crate::providers::{Result, transcript};
use crate::vm::{Bus, DiskFormat, Snapshot, Vm};

/// QEMU's names for the images that it has open, and the disks that it has not.
fn open_and_closed<'a>(located: &Located, disks: &[&'a Drive]) -> (Vec<String>, Vec<&'a Drive>) {
    let (mut open, mut closed) = (Vec::new(), Vec::new());
    for disk in disks {
        match located.running_drive(&disk.slot).and_then(|running| running.tag.get("source/@index")) {
            Some(index) => open.push(format!("libvirt-{index}-format")),
            None => closed.push(*disk),
        }
    }
    (open, closed)
}

/// QEMU's reason, if it refused.
fn refusal_in(answer: &str) -> Option<String> {
    let answer: Value = serde_json::from_str(answer).unwrap_or_default();
    answer.get("return").is_none().then(|| answer["error"]["desc"].as_str().unwrap_or("it did not answer").into())
}

impl Libvirt {
    pub(super) async fn add_to_images(&self, vm: &Vm, located: &Located, disks: &[&Drive], name: &str) -> Result<()> {
        let (open, closed) = open_and_closed(located, disks);
        if !closed.is_empty() {
            let helper = self.define_helper(vm, &closed).await?;
            let added = self.virsh.run_long(&["snapshot-create-as", "--domain", &helper.uuid, "--name", name]).await;
            added.and(self.remove_helper(vm).await)?;
        }
        if open.is_empty() { Ok(()) } else { self.add_to_open_images(&located.live.uuid, &open, name).await }
    }

    /// One transaction has them all as of one moment. A guest agent, if there is one, flushes the file systems first.
    async fn add_to_open_images(&self, uuid: &str, images: &[String], name: &str) -> Result<()> {
        let action =
            |image| json!({"type": "blockdev-snapshot-internal-sync", "data": {"device": image, "name": name}});
        let actions: Vec<Value> = images.iter().map(action).collect();
        let request = json!({"execute": "transaction", "arguments": {"actions": actions}}).to_string();
        let thaw = vec!["domfsthaw", "--domain", uuid];
        // One virsh does all three, and so thaws the guest even if the server dies.
        let commands = [
            vec!["domfsfreeze", "--domain", uuid],
            vec!["qemu-monitor-command", "--domain", uuid, "--cmd", &request],
            thaw.clone(),
        ];
        let answers = self.virsh.batch(&commands).await;
        if answers.is_err() {
            let _ = self.virsh.run(&thaw).await;
        }
        let answers = answers?;
        let is_still_frozen = !answers[0].is_empty() && answers[2].is_empty();
        if is_still_frozen {
            self.virsh.run(&thaw).await?;
        }
        let refusal = refusal_in(&answers[1]);
        transcript::note(|| {
            format!("virsh qemu-monitor-command transaction: {}", refusal.as_deref().unwrap_or("done"))
        });
        refusal.map_or(Ok(()), |reason| Err(Failed(format!("QEMU took no snapshot: {reason}"))))
    }

    /// An image that does not have it is passed over.
    pub(super) async fn delete_from_images(
        &self,
        vm: &Vm,
        located: &Located,
        disks: &[&Drive],
        name: &str,
    ) -> Result<()> {
        const COMMAND: &str = "blockdev-snapshot-delete-internal-sync";
        let (open, closed) = open_and_closed(located, disks);
        for image in open {
            let request = json!({"execute": COMMAND, "arguments": {"device": image, "name": name}}).to_string();
            let command = vec!["qemu-monitor-command", "--domain", &located.live.uuid, "--cmd", &request];
            let refusal = refusal_in(&self.virsh.batch(&[command]).await?[0]);
            if refusal.as_ref().is_some_and(|reason| reason.contains("does not exist")) {
                continue;
            }
            transcript::note(|| {
                format!("virsh qemu-monitor-command {COMMAND}: {}", refusal.as_deref().unwrap_or("done"))
            });
            if let Some(reason) = refusal {
                return Err(Failed(format!("QEMU did not delete the snapshot: {reason}")));
            }
        }
        self.ask_helper(vm, &closed, "snapshot-delete", name).await
    }

    /// For a domain that is switched off.
    pub(super) async fn revert_images(&self, vm: &Vm, disks: &[&Drive], name: &str) -> Result<()> {
        self.ask_helper(vm, disks, "snapshot-revert", name).await
    }

    /// Tells the helper that these disks have the snapshot, and then gives it a command about that.
    async fn ask_helper(&self, vm: &Vm, disks: &[&Drive], command: &str, name: &str) -> Result<()> {
        if disks.is_empty() {
            return Ok(());
        }
        let helper = self.define_helper(vm, disks).await?;
        let ask = async {
            let record = new_record(&Snapshot { name: name.into(), ..Snapshot::default() }, None, &helper)?;
            self.virsh
                .feed(&["snapshot-create", "--domain", &helper.uuid, "--xmlfile", INPUT, "--redefine"], &record)
                .await?;
            self.virsh.run_long(&[command, "--domain", &helper.uuid, "--snapshotname", name]).await
        };
        ask.await.and(self.remove_helper(vm).await)
    }

    async fn define_helper(&self, vm: &Vm, disks: &[&Drive]) -> Result<Domain> {
        self.remove_helper(vm).await?;
        let mut devices = String::new();
        for (disk, slot) in disks.iter().zip(slots_on(Bus::Virtio).chain(slots_on(Bus::Scsi))) {
            let bus = if slot.starts_with("vd") { Bus::Virtio } else { Bus::Scsi };
            devices += &new_disk(&slot, bus, &self.real_path(disk).await?, DiskFormat::Qcow2).to_string();
        }
        let name = helper_name(vm);
        let helper = Domain::parse(&format!(
            "<domain type='qemu'><name>{name}</name><uuid>{}</uuid><memory unit='MiB'>1</memory>
               <description>fleetd is working on a snapshot. Do not start this domain.</description>
               <os><type arch='x86_64' machine='q35'>hvm</type></os><devices>{devices}</devices></domain>",
            uuid_from(&name)
        ))?;
        self.define(&helper.xml).await?;
        Ok(helper)
    }

    pub(super) async fn has_helper(&self, vm: &Vm) -> Result<bool> {
        Ok(self.virsh.list(&["list", "--all", "--name"]).await?.contains(&helper_name(vm)))
    }

    pub(super) async fn remove_helper(&self, vm: &Vm) -> Result<()> {
        if self.has_helper(vm).await? {
            self.virsh.run(&["undefine", "--domain", &helper_name(vm), "--snapshots-metadata"]).await?;
        }
        Ok(())
    }

    /// Its absolute path, also if the definition names it by its pool.
    pub(super) async fn real_path(&self, disk: &Drive) -> Result<String> {
        match disk.path.as_deref().unwrap_or("/") {
            path if path.starts_with('/') => Ok(path.into()),
            in_pool => self.virsh.run(&about(&["vol-path"], in_pool)).await,
        }
    }
}
