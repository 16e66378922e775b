//! `disk.*` and `status.*`, in Salt's shapes.

use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::statvfs::{Statvfs, statvfs};
use serde_json::{Value, json};

use super::Functions;
use crate::host::{boot, mounts, resources};

/// Asking one of these could wait for ever for its server.
const REMOTE_KINDS: &[&str] = &["nfs", "cifs", "smb", "fuse", "autofs", "ceph", "9p"];

pub(super) const FUNCTIONS: Functions = &[
    ("disk.inodeusage", |_, _| {
        Ok(disks(|device, disk| {
            let (all, free) = (disk.files(), disk.files_free());
            json!({"filesystem": device, "inodes": all, "used": all.saturating_sub(free), "free": free, "use": percent(all.saturating_sub(free), free)})
        }))
    }),
    ("disk.percent", |_, given| {
        let mut all = disks(|device, disk| usage(device, disk)["capacity"].take());
        given.text("args").map_or(Ok(all.clone()), |point| {
            all.get_mut(&point).map(Value::take).with_context(|| format!("nothing is mounted on {point}"))
        })
    }),
    ("disk.usage", |_, _| Ok(disks(usage))),
    ("status.loadavg", |_, _| Ok(["1-min", "5-min", "15-min"].into_iter().zip(numbers("/proc/loadavg")?).collect())),
    ("status.meminfo", |_, _| memory()),
    ("status.nproc", |_, _| Ok(std::thread::available_parallelism()?.get().into())),
    ("status.uptime", |_, _| uptime()),
];

fn disks(describe: fn(&str, &Statvfs) -> Value) -> Value {
    let local = mounts::all().into_iter().filter(|mount| !REMOTE_KINDS.iter().any(|kind| mount.kind.starts_with(kind)));
    let measured =
        local.filter_map(|mount| Some((statvfs(mount.point.as_str()).ok().filter(|disk| disk.blocks() > 0)?, mount)));
    measured.map(|(disk, mount)| (mount.point, describe(&mount.device, &disk))).collect()
}

fn percent(used: u64, free: u64) -> String {
    format!("{}%", (u128::from(used) * 100).div_ceil((u128::from(used) + u128::from(free)).max(1)))
}

fn usage(device: &str, disk: &Statvfs) -> Value {
    let kibibytes = |blocks: u64| (blocks.saturating_mul(disk.fragment_size()) / 1024).to_string();
    let (used, free) = (disk.blocks().saturating_sub(disk.blocks_free()), disk.blocks_available());
    json!({"filesystem": device, "1K-blocks": kibibytes(disk.blocks()), "used": kibibytes(used), "available": kibibytes(free), "capacity": percent(used, free)})
}

fn numbers(file: &str) -> Result<Vec<f64>> {
    Ok(std::fs::read_to_string(file)?.split_whitespace().map_while(|word| word.parse().ok()).collect())
}

fn memory() -> Result<Value> {
    let entry = |line: &str| {
        let (name, rest) = line.split_once(':')?;
        Some((name.to_owned(), ["value", "unit"].into_iter().zip(rest.split_whitespace()).collect::<Value>()))
    };
    let mut all: Value = std::fs::read_to_string("/proc/meminfo")?.lines().filter_map(entry).collect();
    let own = resources::memory(Path::new("/"));
    for (name, bytes) in [
        ("MemTotal", own.total),
        ("MemFree", own.free),
        ("MemAvailable", own.available),
        ("SwapTotal", own.swap_total),
        ("SwapFree", own.swap_free),
    ] {
        all[name] = json!({"value": (bytes / 1024).to_string(), "unit": "kB"});
    }
    Ok(all)
}

fn uptime() -> Result<Value> {
    let seconds = boot::uptime()?.as_secs().cast_signed();
    let since = jiff::Timestamp::from_second(jiff::Timestamp::now().as_second() - seconds)?;
    Ok(json!({
        "seconds": seconds, "days": seconds / 86_400, "time": format!("{}:{:02}", seconds / 3600 % 24, seconds / 60 % 60),
        "since_t": since.as_second(), "since_iso": since.strftime("%FT%T").to_string(),
    }))
}
