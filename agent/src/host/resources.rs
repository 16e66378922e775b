//! The memory and the cores that the machine may use.
//!
//! In a container, /proc shows those of the host unless lxcfs covers it. So the limits of the container's control
//! group count too. Version 2 of control groups hides a limit that is set above the container's own group.

use std::path::Path;

use super::container::Container;

/// In bytes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Memory {
    pub total: u64,
    pub free: u64,
    pub available: u64,
    pub swap_total: u64,
    pub swap_free: u64,
}

/// What a control group may use, and uses, in bytes.
struct Group {
    limit: Option<u64>,
    used: u64,
    /// The part of `used` that the kernel takes back when it is short.
    cache: u64,
    swap_limit: Option<u64>,
    swap_used: u64,
}

pub(crate) fn memory(root: &Path) -> Memory {
    let shown = read(root, "proc/meminfo");
    let bytes = |name| field(&shown, name).unwrap_or(0) * 1024;
    let mut memory = Memory {
        total: bytes("MemTotal:"),
        free: bytes("MemFree:"),
        available: bytes("MemAvailable:"),
        swap_total: bytes("SwapTotal:"),
        swap_free: bytes("SwapFree:"),
    };
    if Container::at(root).is_none() {
        return memory;
    }
    let group = group_of_version_2(root).unwrap_or_else(|| group_of_version_1(root));
    if let Some(limit) = group.limit.filter(|limit| *limit < memory.total) {
        memory.total = limit;
        memory.free = limit.saturating_sub(group.used);
        memory.available = limit.saturating_sub(group.used.saturating_sub(group.cache));
    }
    if let Some(limit) = group.swap_limit.filter(|limit| *limit < memory.swap_total) {
        memory.swap_total = limit;
        memory.swap_free = limit.saturating_sub(group.swap_used);
    }
    memory
}

fn group_of_version_2(root: &Path) -> Option<Group> {
    let file = |name: &str| read(root, &format!("sys/fs/cgroup/memory.{name}"));
    let number = |name| file(name).trim().parse::<u64>().ok();
    Some(Group {
        limit: number("max"),
        used: number("current")?,
        cache: field(&file("stat"), "inactive_file").unwrap_or(0),
        swap_limit: number("swap.max"),
        swap_used: number("swap.current").unwrap_or(0),
    })
}

fn group_of_version_1(root: &Path) -> Group {
    let stat = read(root, "sys/fs/cgroup/memory/memory.stat");
    let amount = |name| field(&stat, name).unwrap_or(0);
    let (limit, with_swap) = (field(&stat, "hierarchical_memory_limit"), field(&stat, "hierarchical_memsw_limit"));
    // No limit is written as a number just below 2^63.
    let with_swap = with_swap.filter(|limit| *limit < 1 << 62);
    Group {
        limit,
        used: amount("total_rss") + amount("total_cache"),
        cache: amount("total_inactive_file"),
        swap_limit: with_swap.zip(limit).map(|(both, memory)| both.saturating_sub(memory)),
        swap_used: amount("total_swap"),
    }
}

pub(crate) fn cores(root: &Path) -> u64 {
    let shown = read(root, "proc/cpuinfo").lines().filter(|line| line.starts_with("processor")).count() as u64;
    if Container::at(root).is_none() {
        return shown;
    }
    [allowed_cores(root), cores_of_quota(root)].into_iter().flatten().fold(shown, u64::min)
}

/// Those of the first process, since the agent itself may be held to fewer.
fn allowed_cores(root: &Path) -> Option<u64> {
    let status = read(root, "proc/1/status");
    let mask = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed:"))?;
    Some(mask.chars().filter_map(|digit| digit.to_digit(16)).map(|bits| u64::from(bits.count_ones())).sum())
}

fn cores_of_quota(root: &Path) -> Option<u64> {
    let limit = read(root, "sys/fs/cgroup/cpu.max");
    let (quota, period) = limit.trim().split_once(' ')?;
    Some(quota.parse::<u64>().ok()?.div_ceil(period.parse::<u64>().ok()?.max(1)))
}

/// The number that follows a name at the start of a line.
fn field(text: &str, name: &str) -> Option<u64> {
    let mut words = text.lines().map(str::split_whitespace).find(|words| words.clone().next() == Some(name))?;
    words.nth(1)?.parse().ok()
}

fn read(root: &Path, path: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(root.join(path)).unwrap_or_default()).into()
}

#[cfg(test)]
mod tests {
    use super::super::container::tests::root_with;
    use super::*;

    const LXC: (&str, &str) = ("run/systemd/container", "lxc\n");
    const SHOWN: (&str, &str) =
        ("proc/meminfo", "MemTotal: 8 kB\nMemFree: 6 kB\nMemAvailable: 7 kB\nSwapTotal: 4 kB\nSwapFree: 3 kB\n");

    #[test]
    fn a_container_has_the_memory_of_its_control_group() {
        let of = |files: &[(&str, &str)]| memory(root_with(files).path());
        let as_shown = Memory { total: 8192, free: 6144, available: 7168, swap_total: 4096, swap_free: 3072 };
        let limited = Memory { total: 2000, free: 500, available: 900, swap_total: 1000, swap_free: 900 };
        let version_2 = [
            LXC,
            SHOWN,
            ("sys/fs/cgroup/memory.max", "2000\n"),
            ("sys/fs/cgroup/memory.current", "1500\n"),
            ("sys/fs/cgroup/memory.stat", "active_file 7\ninactive_file 400\n"),
            ("sys/fs/cgroup/memory.swap.max", "1000\n"),
            ("sys/fs/cgroup/memory.swap.current", "100\n"),
        ];
        assert_eq!(of(&version_2), limited);
        assert_eq!(of(&version_2[1..]), as_shown, "this is no container");

        let version_1 = "hierarchical_memory_limit 2000\nhierarchical_memsw_limit 3000\ntotal_cache 600\n\
                         total_rss 900\ntotal_swap 100\ntotal_inactive_file 400\n";
        assert_eq!(of(&[LXC, SHOWN, ("sys/fs/cgroup/memory/memory.stat", version_1)]), limited);
        let unlimited = "hierarchical_memory_limit 9223372036854771712\nhierarchical_memsw_limit 9223372036854771712\n";
        assert_eq!(of(&[LXC, SHOWN, ("sys/fs/cgroup/memory/memory.stat", unlimited)]), as_shown);

        // On Proxmox the limit is one group higher, and lxcfs shows it.
        assert_eq!(of(&[LXC, SHOWN, ("sys/fs/cgroup/memory.max", "max\n"), version_2[3]]), as_shown);
    }

    #[test]
    fn a_container_has_the_cores_that_it_may_use() {
        let of = |files: &[(&str, &str)]| cores(root_with(files).path());
        let cpuinfo = "processor\t: 0\n".repeat(40);
        let (shown, pinned) = (("proc/cpuinfo", &*cpuinfo), ("proc/1/status", "Cpus_allowed:\t01,0000000a\n"));
        assert_eq!(of(&[shown, pinned]), 40);
        assert_eq!(of(&[LXC, shown, pinned, ("sys/fs/cgroup/cpu.max", "max 100000\n")]), 3);
        assert_eq!(of(&[LXC, shown, pinned, ("sys/fs/cgroup/cpu.max", "150000 100000\n")]), 2);
    }
}
