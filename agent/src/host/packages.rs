//! Packages, through apt or dnf.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use fleetd_shared::text::glob_matches;
use fleetd_shared::version::Scheme;

use super::command::Command;

/// Installed versions by name. A package of another architecture is like `libc6:i386`.
pub(crate) type Installed = BTreeMap<String, String>;

#[derive(Clone)]
pub(crate) struct Wanted {
    pub name: String,
    pub version: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Manager {
    Apt,
    Dnf,
}

/// At first boot, cloud-init or unattended-upgrades often holds the lock.
const APT_LOCK_WAIT: &str = "DPkg::Lock::Timeout=600";

impl Manager {
    pub fn detect() -> Result<Self> {
        if Path::new("/etc/debian_version").exists() {
            Ok(Self::Apt)
        } else if Path::new("/usr/bin/dnf").exists() {
            Ok(Self::Dnf)
        } else {
            bail!("this machine has neither apt nor dnf")
        }
    }

    pub fn installed(self) -> Result<Installed> {
        let listing = match self {
            Self::Apt => {
                let format = "${db:Status-Status}\t${Package}\t${Architecture}\t${Version}\n";
                Command::tool("dpkg-query", ["--show", "--showformat", format])
            }
            Self::Dnf => {
                let format = "installed\t%{NAME}\t\t%|EPOCH?{%{EPOCH}:}:{}|%{VERSION}-%{RELEASE}\n";
                Command::tool("rpm", ["--query", "--all", "--queryformat", format])
            }
        };
        let native =
            if self == Self::Apt { Command::tool("dpkg", ["--print-architecture"]).check()? } else { String::new() };
        let qualified = |name: &str, architecture: &str| {
            if architecture == native || architecture == "all" { name.into() } else { format!("{name}:{architecture}") }
        };
        let entry = |line: &str| match line.split('\t').collect::<Vec<_>>()[..] {
            ["installed", name, architecture, version] => Some((qualified(name, architecture), version.to_owned())),
            _ => None,
        };
        Ok(listing.check()?.lines().filter_map(entry).collect())
    }

    /// Whether an installed package stands in for `name`, which is then a virtual package.
    pub fn is_provided(self, name: &str) -> Result<bool> {
        Ok(match self {
            Self::Apt => {
                let listing =
                    Command::tool("dpkg-query", ["--show", "--showformat", "${db:Status-Status},${Provides}\n"]);
                let listing = listing.check()?;
                let provided = listing
                    .lines()
                    .filter_map(|line| line.strip_prefix("installed,"))
                    .flat_map(|line| line.split(", "));
                let is_provided = provided.into_iter().any(|entry| entry.split(' ').next() == Some(name));
                is_provided && Command::tool("apt-cache", ["show", "--", name]).run()?.stdout.is_empty()
            }
            Self::Dnf => Command::tool("rpm", ["--query", "--whatprovides", "--", name]).run()?.code == 0,
        })
    }

    pub fn scheme(self) -> Scheme {
        if self == Self::Apt { Scheme::Dpkg } else { Scheme::Rpm }
    }

    /// The version that installing each of these would bring.
    pub fn candidates(self, names: &[String]) -> Result<Installed> {
        if self == Self::Dnf {
            let query = ["-q", "repoquery", "--latest-limit=1", "--queryformat=%{name} %{evr}\n", "--"];
            let listing = Command::tool("dnf", query).args(names).check()?;
            return Ok(listing
                .lines()
                .filter_map(|line| line.split_once(' '))
                .map(|(name, version)| (name.into(), version.into()))
                .collect());
        }
        let (mut candidates, mut package) = (Installed::new(), String::new());
        for line in Command::tool("apt-cache", ["policy", "--"]).args(names).check()?.lines() {
            match (line.strip_suffix(':').filter(|_| !line.starts_with(' ')), line.strip_prefix("  Candidate: ")) {
                (Some(name), _) => package = name.into(),
                (_, Some(version)) if version != "(none)" => drop(candidates.insert(package.clone(), version.into())),
                _ => {}
            }
        }
        Ok(candidates)
    }

    pub fn refresh(self) -> Result<()> {
        match self {
            Self::Apt => Command::tool("apt-get", ["-q", "-o", APT_LOCK_WAIT, "update"]),
            Self::Dnf => Command::tool("dnf", ["-q", "clean", "expire-cache"]),
        }
        .check()
        .map(drop)
    }

    pub fn install(self, packages: &[Wanted], recommends: bool) -> Result<()> {
        let separator = if self == Self::Apt { '=' } else { '-' };
        let names = packages.iter().map(|Wanted { name, version }| {
            version.as_ref().map_or_else(|| name.clone(), |version| format!("{name}{separator}{version}"))
        });
        match self {
            Self::Apt => Command::tool("apt-get", ["-q", "-y", "-o", APT_LOCK_WAIT])
                .args(["-o", "DPkg::Options::=--force-confold", "-o", "DPkg::Options::=--force-confdef"])
                .args((!recommends).then_some("--no-install-recommends"))
                .args(packages.iter().any(|package| package.version.is_some()).then_some("--allow-downgrades"))
                .env("DEBIAN_FRONTEND", "noninteractive")
                .env("APT_LISTCHANGES_FRONTEND", "none"),
            Self::Dnf => {
                Command::tool("dnf", ["-q", "-y"]).args((!recommends).then_some("--setopt=install_weak_deps=False"))
            }
        }
        .args(["install"])
        .args(names)
        .check()
        .map(drop)
    }
}

impl Wanted {
    pub fn new(name: String, version: Option<String>) -> Result<Self> {
        // apt reads a trailing `-` as "remove".
        let is_name =
            name.starts_with(|c: char| c.is_ascii_alphanumeric()) && !name.ends_with('-') && !name.contains(' ');
        ensure!(is_name, "`{name}` is not a package name");
        if let Some(version) = &version {
            let is_exact = version.starts_with(|c: char| c.is_ascii_digit());
            ensure!(is_exact, "`version: {version}` is not supported; give an exact version, or one that ends in `*`");
        }
        Ok(Self { name, version })
    }

    /// A version matches with or without its epoch and its release.
    pub fn is_among(&self, installed: &Installed) -> bool {
        let Some(present) = installed.get(&self.name) else { return false };
        let without_epoch = present.split_once(':').map_or(present.as_str(), |(_, rest)| rest);
        let upstream = without_epoch.rsplit_once('-').map_or(without_epoch, |(upstream, _)| upstream);
        let matches =
            |wanted: &String| [present, without_epoch, upstream].iter().any(|have| glob_matches(wanted, have));
        self.version.as_ref().is_none_or(matches)
    }
}
