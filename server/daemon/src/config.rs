//! The server's flags, and `server.yaml`, which takes the same names. A flag wins.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fleetd_shared::address::DEFAULT_PORT;
use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::{limits, yaml};
use nix::unistd::geteuid;

pub const SYSTEM_SOCKET: &str = "/run/fleetd/fleetd.sock";
const SYSTEM_CONFIG: &str = "/etc/fleetd/server.yaml";

#[derive(Debug, clap::Args)]
pub struct Flags {
    /// Settings, under the names of these flags [default: /etc/fleetd/server.yaml, if it exists]
    #[arg(long, value_name = "F")]
    config: Option<PathBuf>,
    /// Holds the keys and the store [default: /var/lib/fleetd, or ~/.local/state/fleetd/server without root]
    #[arg(long, value_name = "D")]
    data_dir: Option<PathBuf>,
    /// UDP for agents, and TCP for discovery and the agent's download [default: [::]:7450, with IPv4]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// Also answer Consul's clients here, like 0.0.0.0:8500; the port of --listen always does
    #[arg(long, value_name = "IP:PORT")]
    consul: Option<SocketAddr>,
    /// Where the CLI connects; whoever can open it administers the fleet [default: /run/fleetd/fleetd.sock]
    #[arg(long, value_name = "P")]
    socket: Option<PathBuf>,
    /// Holds `fleetd-agent`, and `fleetd-agent-ARCH` for other architectures [default: beside this program]
    #[arg(long, value_name = "D")]
    agent_dir: Option<PathBuf>,
}

#[derive(Debug, Clone)]
pub struct Config {
    pub data_dir: PathBuf,
    pub listen: SocketAddr,
    pub consul: Option<SocketAddr>,
    pub socket: PathBuf,
    pub agent_dir: PathBuf,
    /// Where `local` sites keep their machines. Only `fleetd dev` has one.
    pub local_machines: Option<PathBuf>,
}

impl Config {
    pub fn load(flags: Flags) -> Result<Self, Diagnostic> {
        let source = match (
            Source::read(flags.config.as_deref().unwrap_or(Path::new(SYSTEM_CONFIG)), limits::TEXT)?,
            &flags.config,
        ) {
            (Some(source), _) => source,
            (None, None) => Source::new("", ""),
            (None, Some(path)) => {
                return Err(Diagnostic::error(format!("{} does not exist", path.display())).hint("check --config"));
            }
        };
        let document = yaml::parse(&source)?;
        let file = document.settings(&["data-dir", "listen", "consul", "socket", "agent-dir"])?;
        let path = |flag: Option<PathBuf>, key| {
            file.optional(key, yaml::Node::string).map(|set| flag.or(set.map(PathBuf::from)))
        };
        let listen = flags.listen.or(file.optional("listen", |listen| listen.parse_as("IP:PORT", "0.0.0.0:7450"))?);
        let socket = match path(flags.socket, "socket")? {
            Some(socket) => socket,
            None if geteuid().is_root() => SYSTEM_SOCKET.into(),
            None => {
                user_socket("server").map_err(|error| Diagnostic::error(error.to_string()).hint("pass --socket"))?
            }
        };
        let beside_us = || {
            std::env::current_exe().ok().and_then(|program| program.parent().map(Path::to_owned)).unwrap_or_default()
        };
        let default_data_dir =
            || if geteuid().is_root() { "/var/lib/fleetd".into() } else { user_state_dir().join("server") };
        Ok(Self {
            data_dir: path(flags.data_dir, "data-dir")?.unwrap_or_else(default_data_dir),
            listen: listen.unwrap_or_else(|| (every_address(), DEFAULT_PORT).into()),
            consul: flags.consul.or(file.optional("consul", |at| at.parse_as("IP:PORT", "0.0.0.0:8500"))?),
            socket,
            agent_dir: path(flags.agent_dir, "agent-dir")?.unwrap_or_else(beside_us),
            local_machines: None,
        })
    }
}

/// IPv6's wildcard takes IPv4 too, unless the system has no IPv6 or keeps the two apart.
fn every_address() -> IpAddr {
    let is_dual = std::fs::read_to_string("/proc/sys/net/ipv6/bindv6only").is_ok_and(|only| only.trim() == "0");
    if is_dual { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
}

pub fn user_state_dir() -> PathBuf {
    let in_home = || std::env::home_dir().unwrap_or_else(std::env::temp_dir).join(".local/state");
    std::env::var_os("XDG_STATE_HOME").map_or_else(in_home, PathBuf::from).join("fleetd")
}

/// A socket's path in a folder that only this user can enter.
pub fn user_socket(name: &str) -> std::io::Result<PathBuf> {
    let is_ours =
        |path: &Path| path.symlink_metadata().is_ok_and(|found| found.uid() == geteuid().as_raw() && found.is_dir());
    let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|runtime| is_ours(runtime));
    let folder = runtime
        .map_or_else(|| std::env::temp_dir().join(format!("fleetd-{}", geteuid())), |runtime| runtime.join("fleetd"));
    fleetd_shared::fs::create_private_dir(&folder)?;
    if !is_ours(&folder) {
        return Err(std::io::Error::other(format!("{} belongs to another user", folder.display())));
    }
    Ok(folder.join(format!("{name}.sock")))
}
