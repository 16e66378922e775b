//! Where a value stands in a fleet file, as far as that decides what a `${name}` means that is no variable.

use fleetd_shared::edition::Edition;
use fleetd_shared::units::Mode;
use fleetd_shared::yaml::Node;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Position {
    Document,
    Machines,
    Machine,
    /// The value of `cloud_init`, or one of a list of them.
    CloudConfig,
    /// The value of `write_files`, or one of its entries.
    WrittenFile,
    /// Anything else within `cloud_init` or `network_config`.
    CloudData,
    /// Within `pillar` or `grains`.
    UserData,
    /// A command or a script, in which `${HOME}` is meant for the shell.
    Shell,
    Elsewhere,
}

impl Position {
    pub fn of_item(self) -> Self {
        match self {
            Self::Document | Self::Machines | Self::Machine => Self::Elsewhere,
            same => same,
        }
    }

    /// That of one key's value, in a mapping with these entries.
    pub fn under(self, key: &str, entries: &[(Node, Node)]) -> Self {
        match (self, key) {
            (Self::Document, "vms" | "containers" | "profiles" | "hosts") => Self::Machines,
            (Self::Machines, _) => Self::Machine,
            (Self::Machine, "cloud_init") => Self::CloudConfig,
            (Self::Machine, "network_config") => Self::CloudData,
            (Self::Machine, "pillar" | "grains") => Self::UserData,
            (Self::CloudConfig, "runcmd" | "bootcmd") | (Self::Shell, _) => Self::Shell,
            (Self::CloudConfig, "write_files") => Self::WrittenFile,
            (Self::WrittenFile, "content") if is_script(entries) => Self::Shell,
            (Self::CloudConfig | Self::WrittenFile | Self::CloudData, _) => Self::CloudData,
            (Self::UserData, _) => Self::UserData,
            _ => Self::Elsewhere,
        }
    }

    /// Whether `${vm.name}` and its like can be used here.
    pub fn has_vm_values(self, edition: Edition) -> bool {
        matches!(self, Self::CloudConfig | Self::WrittenFile | Self::CloudData | Self::Shell) && !edition.is_first()
    }

    pub fn keeps_unknown_names(self, edition: Edition) -> bool {
        match self {
            Self::Shell => true,
            Self::CloudConfig | Self::WrittenFile | Self::CloudData | Self::UserData => edition.is_first(),
            Self::Document | Self::Machines | Self::Machine | Self::Elsewhere => false,
        }
    }
}

/// For an entry of `write_files`.
fn is_script(entries: &[(Node, Node)]) -> bool {
    const ENDINGS: &[&str] = &[".sh", ".bash", "bashrc", "profile", "zshrc"];
    let field = |name: &str| {
        let entry = entries.iter().find(|(key, _)| key.as_text() == Some(name));
        entry.and_then(|(_, value)| value.as_text()).unwrap_or_default()
    };
    field("content").starts_with("#!")
        || ENDINGS.iter().any(|ending| field("path").ends_with(ending))
        || Mode::parse(field("permissions")).is_ok_and(|Mode(bits)| bits & 0o111 != 0)
}
