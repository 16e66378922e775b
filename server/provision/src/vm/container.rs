//! What only a container has. Its volumes are among a spec's disks, each under the path that it is mounted at.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use fleetd_shared::units::Size;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Dropped;

/// The one feature that takes no root on the node.
pub const NESTING: &str = "nesting";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum GuestKind {
    #[default]
    Vm,
    Container,
}

/// As it is declared, or as it was observed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Container {
    pub is_privileged: bool,
    pub swap: Option<Size>,
    /// Like `keyctl`, or `mount=nfs` for a file system that it may mount. One that is not named stays as it is.
    pub features: BTreeMap<String, bool>,
    /// Folders of its node, by the paths that they have inside.
    pub binds: BTreeMap<String, Bind>,
    /// By their paths, which are the same on the node and inside.
    pub devices: BTreeMap<String, Device>,
    /// It is not observed.
    pub id_map: IdMap,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Bind {
    pub source: String,
    pub is_read_only: bool,
    /// Whether every node has the same files at `source`.
    pub is_shared: bool,
}

/// Its owner and mode inside the container.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Device {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

/// The ids that are not shifted as all others are. Each list is in order.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct IdMap {
    pub uid: Vec<IdRange>,
    pub gid: Vec<IdRange>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct IdRange {
    pub inside: u32,
    pub on_node: u32,
    pub count: u32,
}

impl GuestKind {
    /// Its section in the fleet file.
    pub fn section(self) -> &'static str {
        match self {
            Self::Vm => "vms",
            Self::Container => "containers",
        }
    }

    /// The field that declares its further volumes.
    pub fn disks_field(self) -> &'static str {
        match self {
            Self::Vm => "disks",
            Self::Container => "mounts",
        }
    }

    pub fn noun(self) -> &'static str {
        match self {
            Self::Vm => "VM",
            Self::Container => "container",
        }
    }
}

impl fmt::Display for GuestKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.noun())
    }
}

impl Container {
    pub fn features_on(&self) -> BTreeSet<&str> {
        self.features.iter().filter(|(_, is_on)| **is_on).map(|(name, _)| name.as_str()).collect()
    }

    /// What a container that is like `present` is to become. It keeps what someone else has given it.
    pub fn laid_over(&self, present: &Self, dropped: &Dropped) -> Self {
        let mut result = Self { swap: self.swap.or(present.swap), ..present.clone() };
        result.features.retain(|name, _| !dropped.features.contains(name));
        result.features.extend(self.features.clone());
        result.binds.retain(|path, _| !dropped.binds.contains(path));
        result.binds.extend(self.binds.clone());
        result.devices.retain(|path, _| !dropped.devices.contains(path));
        result.devices.extend(self.devices.clone());
        result
    }

    /// The first field in which it differs from `present` in a way that only root on its node can bring about.
    pub fn field_for_root(&self, present: &Self) -> Option<&'static str> {
        [
            ("mounts", self.binds != present.binds),
            ("devices", self.devices != present.devices),
            ("features", self.guarded_features() != present.guarded_features()),
            ("id_map", self.id_map != present.id_map),
        ]
        .into_iter()
        .find_map(|(field, differs)| differs.then_some(field))
    }

    /// The same, for one that is yet to be made.
    pub fn field_for_root_at_creation(&self) -> Option<&'static str> {
        self.field_for_root(&Self { is_privileged: self.is_privileged, ..Self::default() })
    }

    fn guarded_features(&self) -> BTreeSet<&str> {
        self.features_on().into_iter().filter(|name| self.is_privileged || *name != NESTING).collect()
    }

    /// Each way in which it reaches past the usual limits of a container, in a few words.
    pub fn access_to_node(&self) -> BTreeSet<String> {
        let mut access = BTreeSet::from_iter(self.is_privileged.then(|| "`privileged`".to_owned()));
        access.extend(self.guarded_features().iter().map(|name| format!("the feature {name}")));
        access.extend(self.binds.values().map(|bind| format!("a bind mount of {bind}")));
        access.extend(self.devices.keys().map(|path| format!("the device {path}")));
        access.extend((!self.id_map.is_empty()).then(|| format!("the id map {}", self.id_map)));
        access
    }

    /// Whether what is written to this path inside goes to a folder of its node.
    pub fn has_in_a_bind(&self, path: &str) -> bool {
        self.binds.keys().any(|bind| Path::new(path).starts_with(bind))
    }

    /// What only its present node has for it.
    pub fn tie_to_node(&self) -> Option<String> {
        match self.binds.values().find(|bind| !bind.is_shared) {
            Some(bind) => Some(format!("the source of its bind mount {}", bind.source)),
            None => (!self.id_map.is_empty()).then(|| "the permission for its `id_map`".into()),
        }
    }
}

/// Like `/tank/media, read-only`.
impl fmt::Display for Bind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source)?;
        f.write_str(if self.is_read_only { ", read-only" } else { "" })?;
        f.write_str(if self.is_shared { ", shared" } else { "" })
    }
}

/// Like `passed through, gid 44`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("passed through")?;
        self.uid.iter().try_for_each(|uid| write!(f, ", uid {uid}"))?;
        self.gid.iter().try_for_each(|gid| write!(f, ", gid {gid}"))?;
        self.mode.iter().try_for_each(|mode| write!(f, ", mode {mode:04o}"))
    }
}

impl IdMap {
    /// How many ids a container has.
    pub const IDS: u32 = 65_536;
    /// What an id that is not mapped has added to it on the node.
    pub const SHIFT: u32 = 100_000;

    pub fn is_empty(&self) -> bool {
        self.uid.is_empty() && self.gid.is_empty()
    }

    /// One of its lists, with the shifted ranges that lie around those.
    pub fn completed(ranges: &[IdRange]) -> Vec<IdRange> {
        let shifted = |from: u32, to: u32| IdRange { inside: from, on_node: Self::SHIFT + from, count: to - from };
        let (mut all, mut next) = (Vec::new(), 0);
        for range in ranges {
            all.extend([shifted(next, range.inside), *range]);
            next = range.inside + range.count;
        }
        all.push(shifted(next, Self::IDS));
        all.retain(|range| range.count > 0);
        all
    }
}

/// Like `uid 1000 as 1000, gid 40-44 as 40-44`.
impl fmt::Display for IdMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ids =
            |first: u32, count| if count == 1 { first.to_string() } else { format!("{first}-{}", first + count - 1) };
        let ranges = self.uid.iter().map(|range| ("uid", range)).chain(self.gid.iter().map(|range| ("gid", range)));
        let parts: Vec<String> = ranges
            .map(|(kind, it)| format!("{kind} {} as {}", ids(it.inside, it.count), ids(it.on_node, it.count)))
            .collect();
        if parts.is_empty() { f.write_str("none") } else { f.write_str(&parts.join(", ")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_map_covers_every_id_once() {
        let range = |inside, on_node, count| IdRange { inside, on_node, count };
        assert_eq!(IdMap::completed(&[]), [range(0, 100_000, 65_536)]);
        assert_eq!(
            IdMap::completed(&[range(44, 44, 1), range(45, 7, 2), range(65_535, 9, 1)]),
            [range(0, 100_000, 44), range(44, 44, 1), range(45, 7, 2), range(47, 100_047, 65_488), range(65_535, 9, 1)]
        );
    }
}
