//! What is mounted.

use std::path::{Path, PathBuf};

pub(crate) struct Mount {
    pub device: String,
    pub point: String,
    pub kind: String,
    options: Vec<String>,
}

/// The options that the kernel shows as they are given, each with its opposite.
const SWITCHES: &[(&str, &str)] =
    &[("ro", "rw"), ("nosuid", "suid"), ("nodev", "dev"), ("noexec", "exec"), ("noatime", "atime"), ("sync", "async")];

/// As fstab and the kernel write a path.
pub(crate) fn escaped(text: &str) -> String {
    text.replace(' ', r"\040").replace('\t', r"\011").replace('\n', r"\012")
}

pub(crate) fn all() -> Vec<Mount> {
    parse(&std::fs::read_to_string("/proc/self/mounts").unwrap_or_default())
}

fn parse(table: &str) -> Vec<Mount> {
    let mount = |line: &str| {
        let mut fields = line.split(' ').map(|field| field.replace(r"\040", " "));
        let (device, point, kind) = (fields.next()?, fields.next()?, fields.next()?);
        Some(Mount { device, point, kind, options: fields.next()?.split(',').map(String::from).collect() })
    };
    table.lines().filter_map(mount).collect()
}

/// The topmost mount on a path.
pub(crate) fn at(path: &str) -> Option<Mount> {
    let real = Path::new(path).canonicalize().ok()?;
    all().into_iter().rfind(|mount| Path::new(&mount.point) == real)
}

pub(crate) fn is_same_device(left: &str, right: &str) -> bool {
    let real = |device: &str| {
        let tagged = device
            .split_once('=')
            .map(|(tag, value)| format!("/dev/disk/by-{}/{}", tag.to_lowercase(), value.trim_matches('"')));
        let path = PathBuf::from(tagged.as_deref().unwrap_or(device));
        path.canonicalize().ok().filter(|_| path.is_absolute()).unwrap_or(path)
    };
    real(left) == real(right)
}

impl Mount {
    /// The kernel shows neither the file behind a loop device nor the folder behind a bind mount.
    pub fn is_of(&self, device: &str, kind: &str, options: &str) -> bool {
        let is_indirect =
            options.split(',').any(|option| option.ends_with("bind")) || self.device.starts_with("/dev/loop");
        is_indirect || (kind == "tmpfs" && self.kind == kind) || is_same_device(&self.device, device)
    }

    pub fn has_options(&self, wanted: &str) -> bool {
        let has = |option: &str| self.options.iter().any(|present| present == option);
        wanted.split(',').all(|option| {
            SWITCHES.iter().all(|(on, off)| if option == *on { has(on) } else { option != *off || !has(on) })
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn fuzzing_the_table_of_mounts() {
        fleetd_fuzz::texts(&[r"/dev/vda /srv/a\040b ext4 ro,noatime 0 0"], |table| {
            super::parse(table).iter().any(|mount| mount.point == "/srv/a b" && mount.has_options("ro,exec"))
        });
    }
}
