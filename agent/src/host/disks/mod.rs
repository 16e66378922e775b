//! Makes the new room of a disk that grew usable, while its file system is mounted. Nothing is ever moved, made
//! smaller, created or unmounted.

mod layout;
mod plan;

use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::statvfs::statvfs;

use self::layout::Disk;
use self::plan::Growth;
pub(crate) use self::plan::Wanted;
use super::Host;
use super::command::{Command, which};

#[derive(Default)]
pub(crate) struct Report {
    /// The mount points that have more room now.
    pub grown: Vec<String>,
    /// Why some room is not usable, and what would help.
    pub left: Vec<String>,
}

/// It is safe to repeat. An error is that of a tool which should have worked.
pub(crate) fn grow(host: &Host, wanted: &Wanted) -> Result<Report> {
    // A container sees the disks of its host.
    if host.scratch_root.is_some() || host.container().is_some() {
        return Ok(Report::default());
    }
    // cloud-init leaves the boot disk alone for this file too.
    let boot = wanted.boot.filter(|_| !Path::new("/etc/growroot-disabled").exists());
    layout::rescan();
    let disks = layout::read().context("cannot list the disks")?;

    let mut report = Report::default();
    for step in plan::plan(&disks, &Wanted { boot, further: wanted.further.clone() }) {
        match step {
            Ok(growth) => carry_out(&growth, &mut report)?,
            Err(reason) => report.left.push(reason),
        }
    }
    Ok(report)
}

fn carry_out(growth: &Growth<'_>, report: &mut Report) -> Result<()> {
    let Growth { disk, partition, physical_volume, file_system, resize } = growth;
    let point = file_system.point.as_str();
    if let Some(missing) = partition.map(|_| "growpart").into_iter().chain([resize[0]]).find(|it| which(it).is_none()) {
        report.left.push(format!("{point} cannot grow without the program {missing}; install it, and apply again"));
        return Ok(());
    }
    // This comes first, because growpart resizes a physical volume along with its partition.
    let physical_volume = physical_volume.map(|device| extents(device).map(|count| (device, count))).transpose()?;
    if let Some(number) = *partition
        && !grow_partition(disk, number)?
    {
        report
            .left
            .push(format!("partition {number} of {} cannot grow while it is in use; grow it by hand", disk.device));
    }
    let before = statvfs(point)?.blocks();
    if let Some((device, earlier_extents)) = physical_volume {
        grow_logical_volume(device, earlier_extents, &file_system.device)
            .with_context(|| format!("cannot grow the volume of {point}"))?;
    }
    let resized = Command::tool(resize[0], &resize[1..]).uninterrupted().check();
    resized.with_context(|| format!("cannot grow the file system on {point}"))?;
    if statvfs(point)?.blocks() > before {
        log::info!("the file system on {point} has grown");
        report.grown.push(point.into());
    }
    Ok(())
}

/// Returns whether the kernel now has the partition fill the disk.
fn grow_partition(disk: &Disk, number: u32) -> Result<bool> {
    const NO_CHANGE: i32 = 1;
    let output =
        Command::tool("growpart", [&disk.device, &number.to_string()]).merge_streams().uninterrupted().run()?;
    anyhow::ensure!(
        output.code == 0 || output.code == NO_CHANGE,
        "growpart failed on partition {number} of {}: {}",
        disk.device,
        output.stdout.trim()
    );
    Ok(layout::read()?.iter().any(|now| now.device == disk.device && !now.has_room_at_end()))
}

/// It gets only what the physical volume gains. Room that was free before may be meant for snapshots.
fn grow_logical_volume(physical: &str, earlier_extents: u64, logical: &str) -> Result<()> {
    Command::tool("pvresize", [physical]).uninterrupted().check()?;
    let gained = extents(physical)?.saturating_sub(earlier_extents);
    if gained > 0 {
        Command::tool("lvextend", ["--extents", &format!("+{gained}"), logical, physical]).uninterrupted().check()?;
    }
    Ok(())
}

fn extents(physical_volume: &str) -> Result<u64> {
    let said = Command::tool("pvs", ["--noheadings", "--options", "pv_pe_count", physical_volume]).check()?;
    said.trim().parse().with_context(|| format!("pvs gives `{}` as the size of {physical_volume}", said.trim()))
}
