//! The JSON Schema of fleet.yaml, for editors. It checks keys and shapes; the values are for `fleetd check` to judge.

use serde_json::{Value, json};

use self::Shape::{Any, Choice, Either, Fields, Flag, List, Named, Number, Table, Text};
use super::spec::IGNORABLE;
use crate::providers::{GuestId, PROVIDERS};

/// A key, what it holds, and its description.
pub(crate) type Key = (&'static str, Shape, &'static str);

#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Any,
    /// Any scalar, as the parser reads `2048` for text too.
    Text,
    Number,
    Flag,
    Choice(&'static [&'static str]),
    /// A single value counts as a list of one.
    List(&'static Shape),
    /// A mapping whose keys the user chooses.
    Named(&'static Shape),
    Fields(&'static [Key]),
    /// One of `TABLES`, `site`, or a provider's name.
    Table(&'static str),
    Either(&'static Shape, &'static Shape),
}

const HOST: &[Key] = &[
    ("ip", Text, "The address to scrape, in place of the one that its agent reports"),
    ("is_node", Either(&Text, &Fields(NODE)), "The node of a site that it is, if its name does not tell, or false"),
];

pub(super) const NODE: &[Key] = &[("site", Text, "The node's site"), ("name", Text, "The node's name on that site")];

const PROFILE: &[Key] = &[("profile", Text, "The profile that gives the other fields")];
const EXTENDS: &[Key] = &[("extends", Text, "The profile that this one adds to")];

const TABLES: &[(&str, &[&[Key]])] = &[
    ("vm", &[PROFILE, GUEST, VM, SIZES, VM_SIZES, NIC, NIC_OPTIONS, NIC_MODEL, CONFIGURATION]),
    ("container", &[PROFILE, GUEST, CONTAINER, SIZES, CONTAINER_SIZES, NIC, NIC_OPTIONS, CONFIGURATION]),
    (
        "profile",
        &[EXTENDS, GUEST, VM, CONTAINER, SIZES, VM_SIZES, CONTAINER_SIZES, NIC, NIC_OPTIONS, NIC_MODEL, CONFIGURATION],
    ),
    ("flavor", &[SIZES, VM_SIZES, CONTAINER_SIZES]),
    ("host", &[HOST, CONFIGURATION]),
    ("template", &[&[("site", Text, "The site to build it on")], IMAGE]),
    ("network", &[NETWORK, NIC_OPTIONS, NIC_MODEL]),
    ("nic", &[NIC, NIC_OPTIONS, NIC_MODEL]),
    ("disk", &[DISK]),
    ("rollout", &[ROLLOUT]),
    ("hook", &[HOOK]),
    ("patch", &[PATCH]),
    ("service", &[SERVICE]),
    ("schedule", &[SCHEDULE]),
    ("destination", &[DESTINATION]),
];

const DOCUMENT: &[Key] = &[
    ("fleet", Fields(FLEET), "What holds for the whole fleet"),
    ("vars", Named(&Any), "Values for ${name}, which --var and --var-file override"),
    ("include", List(&Text), "Further files with the same sections as vms/*.yaml"),
    ("sites", Named(&Table("site")), "The places where VMs run"),
    ("networks", Named(&Table("network")), "The networks that VMs join"),
    ("templates", Named(&Table("template")), "Templates that are built from cloud images, and those of containers"),
    ("flavors", Named(&Table("flavor")), "Named sizes"),
    ("profiles", Named(&Table("profile")), "Fields that VMs and containers share"),
    ("vms", Named(&Table("vm")), "VMs by name; db-[01:03] declares three"),
    ("containers", Named(&Table("container")), "LXC containers by name, with ranges as in `vms`"),
    ("hosts", Named(&Table("host")), "Machines that fleetd configures but did not create"),
    ("schedules", Named(&Table("schedule")), "Jobs that the server starts by the clock"),
    ("notify", Named(&Table("destination")), "Who is told when something happens"),
    ("nodegroups", Named(&List(&Text)), "Named targets"),
    ("discovery", Fields(DISCOVERY), "What Prometheus is told, and who may ask"),
    ("drift", Fields(DRIFT), "Checks or enforces states at an interval"),
    ("pillar", Fields(PILLAR), "How pillar is rendered and merged"),
    ("jinja", Fields(JINJA), "Jinja's white space and delimiters"),
    ("mine", Fields(MINE), "Data that machines share with each other"),
];

const FLEET: &[Key] = &[
    ("name", Text, "A server refuses a directory with another name"),
    ("domain", Text, "The VMs' DNS domain"),
    ("server", List(&Text), "The names or addresses that agents dial"),
    ("ids", Choice(&["name", "fqdn"]), "Whether a VM's id has the domain added"),
    ("roots", Fields(ROOTS), "Folders to use in place of states/ and pillar/"),
];

const SCHEDULE: &[Key] = &[
    ("cron", Text, "Minute, hour, day, month and weekday, like \"30 3 * * 1-5\""),
    ("timezone", Text, "For `cron`, like Europe/Berlin; UTC without it"),
    ("every", Text, "An interval like 6h, in place of `cron`"),
    ("target", Text, "A glob, or a compound target"),
    ("call", Text, "A function, as for `fleetd call`"),
    ("args", Any, "The function's arguments, as a list or by name"),
    ("run", Text, "A shell command, in place of `call`"),
    ("batch", Text, "How many machines work at once, like 5 or 10%"),
    ("timeout", Text, "How long each machine may take"),
];

const DESTINATION: &[Key] = &[
    ("webhook", Text, "A URL that gets each message as JSON, or !secret NAME"),
    ("ntfy", Text, "The URL of an ntfy topic, or !secret NAME"),
    ("slack", Text, "The URL of an incoming hook of Slack or Mattermost, as !secret NAME"),
    ("smtp", Text, "A mail server, as HOST or HOST:PORT"),
    ("events", List(&Choice(super::notify::EVENT_NAMES)), "What it is told of; by default the failures"),
    ("down_after", Text, "How long a machine is silent before it counts as down; by default 2m"),
    ("ca_file", Text, "A .pem or .crt file beside fleet.yaml, or an absolute path on the server"),
    ("token", Text, "A bearer token for the URL, as !secret NAME"),
    ("from", Text, "The mail's sender"),
    ("to", List(&Text), "The mail's recipients"),
    ("tls", Choice(&["starttls", "implicit", "none"]), "By default starttls, and implicit on port 465"),
    ("user", Text, "The login at the mail server"),
    ("password", Text, "Its password, as !secret NAME"),
];

const ROOTS: &[Key] = &[
    ("states", List(&Text), "State trees; the first that has a file wins"),
    ("pillar", List(&Text), "Pillar trees; the first that has a file wins"),
];

const NETWORK: &[Key] = &[
    ("site", Text, "The site that has this network"),
    ("bridge", Text, "The bridge that VMs are plugged into"),
    ("vlan", Number, "A VLAN tag, from 1 to 4094"),
    ("cidr", Text, "Like 192.0.2.0/24"),
    ("gateway", Text, "The default gateway"),
    ("cidr6", Text, "Like 2001:db8::/64"),
    ("gateway6", Text, "The default gateway for IPv6"),
    ("dns", List(&Text), "Name servers"),
    ("pool", Text, "Addresses for VMs that name none, like 192.0.2.100-192.0.2.199"),
    ("create", Flag, "Create the network if it is missing"),
    ("zone", Text, "The Proxmox SDN zone to create it in"),
    ("nat", Flag, "Give a created network a way out through NAT"),
];

const IMAGE: &[Key] = &[
    ("url", Text, "Where the image is downloaded from"),
    ("file", Text, "An image file, in place of `url`"),
    ("volume", Text, "An image that is already on the site's storage, in place of `url`"),
    ("sha256", Text, "The image's SHA-256 checksum"),
    ("sha512", Text, "The image's SHA-512 checksum"),
];

const SIZES: &[Key] = &[
    ("cores", Number, "CPU cores in each socket"),
    ("memory", Text, "Like 2GiB; a bare number is MiB"),
    ("disk", Either(&Text, &Table("disk")), "The boot disk, or only its size, like 20GiB; a bare number is GiB"),
];

const VM_SIZES: &[Key] = &[
    ("sockets", Number, "CPU sockets"),
    ("cpu", Text, "The CPU type, like host"),
    ("balloon", Text, "The least memory that ballooning leaves"),
];

const CONTAINER_SIZES: &[Key] =
    &[("swap", Text, "How much of its node's swap a container may use; a bare number is MiB")];

const NIC_MODEL: &[Key] = &[("model", Text, "The kind of NIC, like virtio or e1000")];

const NIC: &[Key] = &[
    ("network", Text, "One of `networks`"),
    ("ip", Text, "An address or `dhcp`; by default the next free one of the network's pool. A range counts on from it"),
    ("ip6", Text, "An IPv6 address, `dhcp` or `auto`"),
    ("mac", Text, "The MAC address"),
    ("vlan", Number, "A VLAN tag, in place of the network's"),
    ("link_down", Flag, "As if its cable were pulled"),
];

const NIC_OPTIONS: &[Key] = &[
    ("mtu", Number, "The NIC's MTU"),
    ("rate", Text, "The most that the NIC carries, like 50MiB/s"),
    ("firewall", Flag, "Whether Proxmox's firewall filters the NIC"),
];

const GUEST: &[Key] = &[
    ("site", Text, "One of `sites`; needed when there are several"),
    ("node", Text, "The Proxmox node"),
    (GuestId::NAME, Number, "The Proxmox id; by default the lowest free one"),
    ("template", Text, "One of `templates`, or the name or id of an existing one"),
    ("description", Text, "Your text in the VM's notes"),
    ("imported", Flag, "The VM was adopted, not created"),
    ("flavor", Text, "One of `flavors`"),
    ("nics", List(&Table("nic")), "Further network interfaces"),
    ("users", List(&Fields(USER)), "Users, who replace the image's default one"),
    ("ha", Either(&Flag, &Fields(HA)), "Have the cluster restart the VM elsewhere when its node fails"),
    ("backup", List(&Text), "The site's backup jobs that take this VM"),
    ("pool", Text, "The Proxmox resource pool"),
    ("start_at_boot", Flag, "Start the VM when its host starts"),
    ("start_order", Number, "Its place among the guests that start with their node, the lowest first"),
    ("start_delay", Text, "How long the next of those waits after it, like 30s"),
    ("power", Choice(&["running", "stopped"]), "Whether the VM runs"),
    ("shutdown_timeout", Text, "How long the guest may take to shut down; by default 5m"),
    ("options", Named(&Any), "The provider's own settings, passed on as they are"),
    ("ignore", List(&Choice(IGNORABLE)), "Fields that are left to other automation"),
    ("protect", Flag, "Never destroy this VM"),
    ("accept", Choice(&["manual", "auto"]), "With `auto`, the VM's token alone admits its key"),
];

const VM: &[Key] = &[
    ("iso", Either(&Text, &Fields(IMAGE)), "An unattended installer, in place of a template"),
    ("cdrom", Either(&Text, &Fields(IMAGE)), "An ISO that stays in; a VM with no template starts from it"),
    ("clone", Choice(&["full", "linked"]), "How the template's disk is copied"),
    ("firmware", Choice(&["bios", "uefi"]), "What the VM boots with"),
    ("disks", Named(&Either(&Text, &Table("disk"))), "Further disks by name, each with its size"),
    ("tpm", Flag, "Give the VM a TPM 2.0"),
    ("pci", List(&Either(&Text, &Fields(PCI))), "The cluster's mappings of PCI devices to pass through"),
    ("usb", List(&Text), "The cluster's mappings of USB devices to pass through"),
    (
        "cloud_init",
        List(&Either(&Text, &Named(&Any))),
        "Files in cloud-init/, or cloud-config written in place; `false` for none",
    ),
    ("network_config", Either(&Text, &Named(&Any)), "A file in cloud-init/, or network-config written in place"),
];

const CONTAINER: &[Key] = &[
    ("privileged", Flag, "Make the container's root the root of its node"),
    ("features", Either(&List(&Text), &Fields(FEATURES)), "What the container may do; by default `nesting`"),
    (
        "mounts",
        Named(&Either(&Text, &Either(&Fields(VOLUME), &Fields(BIND)))),
        "Volumes and bind mounts, by their paths inside",
    ),
    ("devices", List(&Either(&Text, &Fields(DEVICE))), "Devices of its node, like /dev/net/tun"),
    ("id_map", Fields(ID_MAP), "Ids that the container shares with its node"),
];

const FEATURES: &[Key] = &[
    ("nesting", Flag, "Let it make namespaces, as systemd and Docker do"),
    ("keyctl", Flag, "Let it use the kernel's key rings, as Docker does"),
    ("fuse", Flag, "Let it mount FUSE file systems"),
    ("mknod", Flag, "Let it make some device nodes"),
    ("mount", List(&Text), "Types of file system that it may mount, like nfs"),
];

pub(super) const VOLUME: &[Key] = &[
    ("size", Text, "Like 8GiB"),
    ("storage", Text, "In place of the site's storage; a change moves the volume"),
    ("replicate", Flag, "Whether replication jobs copy it"),
    ("backup", Flag, "Whether backups have it; by default they do"),
];

/// A container's root is in every backup.
pub(super) const ROOT_DISK: &[Key] = VOLUME.split_at(3).0;

pub(super) const BIND: &[Key] = &[
    ("bind", Text, "The folder on the node"),
    ("read_only", Flag, "Whether the container may only read it"),
    ("shared", Flag, "Every node has the same files there, so the container may move"),
];

pub(super) const DEVICE: &[Key] = &[
    ("path", Text, "Like /dev/dri/renderD128"),
    ("uid", Number, "Its owner inside the container"),
    ("gid", Number, "Its group inside the container"),
    ("mode", Text, "Like 0660"),
];

pub(super) const ID_MAP: &[Key] = &[
    ("uid", Named(&Number), "For a user id inside, or a range like 1000-1009, the first id on the node"),
    ("gid", Named(&Number), "The same for groups"),
];

pub(super) const DISK: &[Key] = &[
    ("size", Text, "Like 100GiB"),
    ("storage", Text, "In place of the site's storage; a change moves the disk"),
    ("bus", Choice(&["scsi", "virtio", "sata", "ide"]), "What the disk is plugged into"),
    ("format", Choice(&["raw", "qcow2", "vmdk"]), "The format of its volume"),
    ("discard", Flag, "Give the room that the guest frees back to the storage"),
    ("ssd", Flag, "Show it to the guest as an SSD"),
    ("iothread", Flag, "Give it a thread of its own"),
    ("cache", Choice(&["none", "directsync", "writethrough", "writeback", "unsafe"]), "How the host caches it"),
    ("backup", Flag, "Whether backups have it"),
    ("replicate", Flag, "Whether replication jobs copy it"),
    ("read_rate", Text, "The most that it reads, like 100MiB/s"),
    ("write_rate", Text, "The most that it writes"),
    ("read_iops", Number, "The most reads each second"),
    ("write_iops", Number, "The most writes each second"),
];

pub(super) const PCI: &[Key] = &[
    ("mapping", Text, "The mapping's name"),
    ("pcie", Flag, "Plug it in as PCI Express, on a q35 machine"),
    ("primary_gpu", Flag, "Make it the VM's display"),
    ("rombar", Flag, "Show the card's ROM to the guest"),
    ("mdev", Text, "The type of mediated device"),
];

pub(super) const HA: &[Key] = &[
    ("state", Choice(&["started", "stopped", "ignored"]), "What HA is asked for; `power` wins over the first two"),
    ("nodes", List(&Text), "Where the VM runs while one of them is up"),
    ("strict", Flag, "Never run it on any other node"),
    ("max_restart", Number, "Tries on the same node after a start has failed"),
    ("max_relocate", Number, "Tries on other nodes after that"),
];

const USER: &[Key] = &[
    ("name", Text, "The login name"),
    ("sudo", Flag, "Allow sudo with no password"),
    ("ssh_keys", List(&Text), "Public keys, each one line"),
    ("password", Text, "!secret NAME, or a hash from mkpasswd"),
];

const CONFIGURATION: &[Key] = &[
    ("family", Choice(&["debian", "redhat"]), "The family of its operating system"),
    ("tags", List(&Text), "Tags, which T@tag matches"),
    ("states", List(&Text), "SLS names, added to what the top file gives"),
    ("pillar", Named(&Any), "Pillar data, added to what the top file gives"),
    ("grains", Named(&Any), "Grains that the server sets"),
    ("agent", Flag, "`false` for a machine that runs no agent"),
    ("services", List(&Table("service")), "Services that no agent registers"),
    ("ansible", Fields(ANSIBLE), "A playbook that `fleetd apply` runs"),
    ("rollout", Table("rollout"), "How a change is rolled out to it"),
    ("after", List(&Text), "Targets whose machines go first in a rollout"),
    ("patch", Table("patch"), "Which package updates it gets, and when"),
];

const ROLLOUT: &[Key] = &[
    ("batch", Text, "How many machines change at once, like 5 or 10%"),
    ("settle", Text, "How long its checks must stay out of critical, like 30s"),
    ("deadline", Text, "How long it has to become well, like 5m"),
    ("on_failure", Choice(&["stop", "rollback", "restore"]), "What happens to it if a change leaves it unwell"),
    ("keep_snapshot", Text, "How long the snapshot of `restore` stays afterwards, like 24h"),
    ("pre", Either(&List(&Text), &Table("hook")), "States to run before its turn"),
    ("post", Either(&List(&Text), &Table("hook")), "States to run after its turn, once it is well"),
];

const HOOK: &[Key] = &[
    ("states", List(&Text), "SLS names"),
    ("on", List(&Text), "The machines that run them, in place of the one whose turn it is"),
];

const PATCH: &[Key] = &[
    ("window", Text, "When its window opens, as a cron pattern like \"0 3 * * sun\""),
    ("within", Text, "How long the window stays open, like 2h"),
    ("timezone", Text, "That of the window, like Europe/Berlin"),
    ("only", Choice(&["all", "security"]), "Which updates it gets"),
    ("exclude", List(&Text), "Packages that are left as they are, like postgresql-*"),
    ("reboot", Choice(&["if-needed", "always", "never"]), "Whether it restarts afterwards"),
];

const ANSIBLE: &[Key] = &[
    ("playbook", Text, "Its path from the fleet directory"),
    ("vars", Named(&Any), "Variables for this machine"),
    ("user", Text, "Whom Ansible logs in as; by default the first of `users`"),
];

const DISCOVERY: &[Key] = &[
    ("allow", List(&Text), "Networks that need no token; by default loopback"),
    ("address", List(&Text), "Subnets or interfaces; the first that fits gives a machine's address"),
    ("datacenter", Text, "The datacenter that Consul's clients see; by default dc1"),
    ("services", Named(&Table("service")), "Fields that replace a service's own, by its name"),
];

const SERVICE: &[Key] = &[
    ("name", Text, "The service's name, which is its job"),
    ("id", Text, "Tells two services of one name apart"),
    ("port", Number, "The port to scrape"),
    ("address", Text, "In place of the machine's address"),
    ("tags", List(&Text), "The service's tags"),
    ("meta", Named(&Text), "Metadata for relabelling"),
    ("path", Text, "The path of its metrics"),
    ("scheme", Choice(&["http", "https"]), "How it is scraped"),
    ("interval", Text, "Time between scrapes, like 30s"),
    ("timeout", Text, "Time for one scrape"),
    ("params", Named(&Text), "Query parameters for each scrape"),
    ("labels", Named(&Text), "Labels for its series"),
    ("scrape", Flag, "Whether it is scraped"),
];

const DRIFT: &[Key] = &[
    ("interval", Text, "Time between checks, like 30m"),
    ("mode", Choice(&["report", "enforce"]), "Whether what has drifted is put right"),
];

const PILLAR: &[Key] = &[
    ("trust_grains", Flag, "Allow secrets in files that depend on grains that a machine claims"),
    ("merge_lists", Flag, "Join lists instead of replacing them"),
    ("merge_strategy", Choice(&["recurse", "smart", "overwrite"]), "How pillar files are merged"),
    ("includes_override_sls", Flag, "Let an included file win over the one that includes it"),
];

const JINJA: &[Key] = &[("sls", Fields(DIALECT), "For SLS files"), ("files", Fields(DIALECT), "For file templates")];

const DIALECT: &[Key] = &[
    ("trim_blocks", Flag, "Drop the line break after a block tag"),
    ("lstrip_blocks", Flag, "Drop the indentation before a block tag"),
    ("keep_trailing_newline", Flag, "Keep a template's final line break"),
    ("block_start_string", Text, "In place of {%"),
    ("block_end_string", Text, "In place of %}"),
    ("variable_start_string", Text, "In place of {{"),
    ("variable_end_string", Text, "In place of }}"),
    ("comment_start_string", Text, "In place of {#"),
    ("comment_end_string", Text, "In place of #}"),
    ("line_statement_prefix", Text, "Starts a line that is a statement"),
    ("line_comment_prefix", Text, "Starts a comment that runs to the end of its line"),
];

const MINE: &[Key] = &[
    ("enabled", Flag, "Switches the mine on"),
    ("interval", Text, "Time between refreshes, like 1h"),
    ("functions", Named(&Any), "What every machine shares"),
    ("multiline", List(&Text), "The entries that may hold line breaks"),
];

pub fn json_schema() -> Value {
    let mut definitions: fleetd_shared::JsonMap =
        TABLES.iter().map(|(name, groups)| ((*name).into(), object(&groups.concat()))).collect();
    definitions.extend(PROVIDERS.iter().map(|kind| (kind.name.into(), object(kind.settings))));
    let site: Vec<Key> = PROVIDERS.iter().map(|kind| (kind.name, Table(kind.name), kind.description)).collect();
    definitions.insert("site".into(), object(&site));
    // Null unsets a value, wherever it stands.
    definitions.insert("variable".into(), json!({"type": ["string", "null"], "pattern": r"\$\{[^}]+\}"}));
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "fleet.yaml",
        "description": "A fleet for fleetd. It also fits vms/*.yaml and included files.",
        "type": ["object", "null"],
        "properties": object(DOCUMENT)["properties"],
        "additionalProperties": false,
        "definitions": definitions,
    })
}

/// The keys of one of `TABLES`, for comparing with the parser's.
#[cfg(test)]
pub(super) fn keys(section: &str) -> Vec<&'static str> {
    let tables = TABLES.iter().filter(|(name, _)| *name == section);
    tables.flat_map(|(_, groups)| groups.concat()).map(|(name, ..)| name).collect()
}

pub(crate) fn key_names(keys: &[Key]) -> Vec<&'static str> {
    keys.iter().map(|(name, ..)| *name).collect()
}

fn object(keys: &[Key]) -> Value {
    let property = |(name, shape, description): &Key| {
        let mut schema = schema(shape);
        schema["description"] = (*description).into();
        (*name, schema)
    };
    json!({"type": "object", "properties": keys.iter().map(property).collect::<Value>(), "additionalProperties": false})
}

fn schema(shape: &Shape) -> Value {
    let or_variable = |exact: Value| json!({"anyOf": [exact, {"$ref": "#/definitions/variable"}]});
    match shape {
        Any => json!({}),
        Text => json!({"type": ["string", "number", "boolean", "null"]}),
        Number => or_variable(json!({"type": ["integer", "string"], "pattern": "^[0-9]+$"})),
        // Editors read YAML 1.2, where these words are text.
        Flag => or_variable(json!({"enum": [true, false, "yes", "no", "on", "off"]})),
        Choice(choices) => or_variable(json!({"enum": choices})),
        List(item) => json!({"anyOf": [{"type": "array", "items": schema(item)}, schema(item)]}),
        Named(value) => or_variable(json!({"type": "object", "additionalProperties": schema(value)})),
        Fields(keys) => or_variable(object(keys)),
        Table(name) => or_variable(json!({"$ref": format!("#/definitions/{name}")})),
        Either(one, other) => json!({"anyOf": [schema(one), schema(other)]}),
    }
}

#[cfg(test)]
mod tests {
    use super::super::layers::{FLAVOR_FIELDS, HOST_FIELDS, guest_fields, profile_fields};
    use super::super::{SECTIONS, SETTINGS, image, network};
    use super::*;
    use crate::vm::GuestKind;

    #[test]
    fn every_key_that_the_parser_knows_is_in_the_schema() {
        for (known, described) in [
            (&guest_fields(GuestKind::Vm)[..], keys("vm")),
            (&guest_fields(GuestKind::Container), keys("container")),
            (&profile_fields(), keys("profile")),
            (FLAVOR_FIELDS, keys("flavor")),
            (HOST_FIELDS, keys("host")),
            (image::TEMPLATE_FIELDS, keys("template")),
            (super::super::schedule::FIELDS, keys("schedule")),
            (super::super::rollout::FIELDS, keys("rollout")),
            (super::super::hook::FIELDS, keys("hook")),
            (super::super::patch::FIELDS, keys("patch")),
            (super::super::notify::FIELDS, keys("destination")),
            (network::FIELDS, keys("network")),
            (&[SECTIONS, SETTINGS].concat(), DOCUMENT.iter().map(|(name, ..)| *name).collect()),
        ] {
            assert_eq!(known.iter().find(|key| !described.contains(key)), None);
        }
    }
}
