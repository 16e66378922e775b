//! The server's flags, and `server.yaml`, which takes the same names. A flag wins.

pub(crate) mod git;
pub(crate) mod git_url;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fleetd_shared::address::DEFAULT_PORT;
use fleetd_shared::diagnostic::{Diagnostic, Problem, Source};
use fleetd_shared::units::TimeOrNever;
use fleetd_shared::{limits, yaml};
use fleetd_store::DatabaseUrl;
use nix::unistd::{User, geteuid};

use crate::backup::{AgeRecipient, Schedule};
use crate::people::{OIDC_SETTINGS, OidcFlags, OidcSettings};

pub const SYSTEM_SOCKET: &str = "/run/fleetd/fleetd.sock";
pub const HTTPS_PORT: u16 = 7451;
const SYSTEM_CONFIG: &str = "/etc/fleetd/server.yaml";
/// The account that the packages make.
const SYSTEM_USER: &str = "fleetd";
const SETTINGS: &[&str] = &[
    "data-dir",
    "store",
    "listen",
    "https",
    "tls-cert",
    "tls-key",
    "consul",
    "socket",
    "agent-dir",
    "backup-dir",
    "backup-every",
    "backup-keep",
    "backup-recipient",
];
/// The packages make it, and their unit may write there.
const SYSTEM_BACKUPS: &str = "/var/backups/fleetd";
const USUAL_BACKUP_INTERVAL: Duration = Duration::from_secs(24 * 3600);
const USUAL_BACKUPS_KEPT: usize = 14;

#[derive(Debug, clap::Args)]
pub struct Flags {
    /// Settings, under the names of these flags [default: /etc/fleetd/server.yaml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Holds the keys and the store [default: /var/lib/fleetd, or ~/.local/state/fleetd/server for an ordinary user]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// A PostgreSQL database, which several servers can share [default: the embedded store]
    #[arg(long, value_name = "URL", env = "FLEETD_STORE", hide_env_values = true)]
    store: Option<String>,
    /// UDP for agents, and TCP for discovery and the agent's download [default: [::]:7450, with IPv4]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// The API and the console [default: the port after that of --listen]
    #[arg(long, value_name = "IP:PORT")]
    https: Option<SocketAddr>,
    /// Your own certificate with its chain, as PEM; it is read again when it changes [default: a self-made one]
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// That certificate's private key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Also answer Consul's clients here, like 0.0.0.0:8500; the port of --listen always does
    #[arg(long, value_name = "IP:PORT")]
    consul: Option<SocketAddr>,
    /// Where the CLI connects; whoever can open it administers the fleet [default: /run/fleetd/fleetd.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Holds `fleetd-agent`, and `fleetd-agent-ARCH` for other architectures [default: /usr/lib/fleetd for a package, else beside this program]
    #[arg(long, value_name = "DIR")]
    agent_dir: Option<PathBuf>,
    /// The folder for backups [default: /var/backups/fleetd, or ~/.local/state/fleetd/backups for an ordinary user]
    #[arg(long, value_name = "DIR")]
    backup_dir: Option<PathBuf>,
    /// The time between backups, or `never` [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = backup_interval)]
    backup_every: Option<TimeOrNever>,
    /// How many backups to keep [default: 14]
    #[arg(long, value_name = "N")]
    backup_keep: Option<NonZeroUsize>,
    /// Encrypt backups to this age recipient; may be repeated [default: the recipients in secrets.yaml]
    #[arg(long, value_name = "age1…")]
    backup_recipient: Vec<String>,
    #[command(flatten)]
    oidc: OidcFlags,
    #[command(flatten)]
    git: Box<git::GitFlags>,
}

#[derive(Debug, Clone)]
pub struct Config {
    pub data_dir: PathBuf,
    pub store: Option<DatabaseUrl>,
    pub listen: SocketAddr,
    pub https: SocketAddr,
    /// The files of a certificate and of its key.
    pub own_certificate: Option<(PathBuf, PathBuf)>,
    pub oidc: Option<OidcSettings>,
    pub backups: Option<Schedule>,
    pub git: Option<git::GitSettings>,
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
        let document = yaml::parse_settings(&source)?;
        let file = document.settings(&[SETTINGS, OIDC_SETTINGS, git::SETTINGS].concat())?;
        let path = |flag: Option<PathBuf>, key| {
            file.optional(key, yaml::Node::string).map(|set| flag.or(set.map(PathBuf::from)))
        };
        let listen = flags.listen.or(file.optional("listen", |listen| listen.parse_as("IP:PORT", "0.0.0.0:7450"))?);
        let listen = listen.unwrap_or_else(|| (every_address(), DEFAULT_PORT).into());
        let https = flags.https.or(file.optional("https", |https| https.parse_as("IP:PORT", "0.0.0.0:7451"))?);
        let next_port = listen.port().checked_add(1).filter(|_| listen.port() != 0).unwrap_or(0);
        let own_certificate = match (path(flags.tls_cert, "tls-cert")?, path(flags.tls_key, "tls-key")?) {
            (None, None) => None,
            (Some(certificate), Some(key)) => Some((certificate, key)),
            _ => return Err(Diagnostic::error("a certificate needs its key").hint("give both tls-cert and tls-key")),
        };
        // These errors show no line of the file, which may hold a password or a private key.
        let store = flags.store.or(file.optional("store", yaml::Node::string)?);
        let recipients = Some(flags.backup_recipient).filter(|given| !given.is_empty());
        let recipients = recipients.unwrap_or(file.list("backup-recipient", yaml::Node::string)?);
        let recipients: Result<Vec<AgeRecipient>, _> = recipients.iter().map(|text| text.parse()).collect();
        let recipients = recipients.map_err(|error| Diagnostic::error(format!("backup-recipient: {error}")))?;
        let interval = flags.backup_every.or(file.optional("backup-every", |every| every.read(backup_interval))?);
        let keep = flags.backup_keep.or(file.optional("backup-keep", |keep| keep.parse_as("a count above 0", "14"))?);
        let data_dir = path(flags.data_dir, "data-dir")?;
        let directory = path(flags.backup_dir, "backup-dir")?.or_else(|| usual_backup_dir(data_dir.is_some()));
        let backups = match (directory, interval.unwrap_or(TimeOrNever::Time(USUAL_BACKUP_INTERVAL))) {
            (_, TimeOrNever::Never) => None,
            (Some(directory), TimeOrNever::Time(interval)) => {
                Some(Schedule { directory, interval, keep: keep.map_or(USUAL_BACKUPS_KEPT, usize::from), recipients })
            }
            (None, _) if interval.is_none() && keep.is_none() && recipients.is_empty() => None,
            (None, _) => {
                return Err(Diagnostic::error("backups are set up, but have no folder").hint("give backup-dir"));
            }
        };
        let socket = match path(flags.socket, "socket")? {
            Some(socket) => socket,
            None if is_system() => SYSTEM_SOCKET.into(),
            None => {
                user_socket("server").map_err(|error| Diagnostic::error(error.to_string()).hint("pass --socket"))?
            }
        };
        let default_data_dir = || if is_system() { "/var/lib/fleetd".into() } else { user_state_dir().join("server") };
        Ok(Self {
            data_dir: data_dir.unwrap_or_else(default_data_dir),
            store: store.map(|url| url.parse()).transpose().map_err(Diagnostic::error)?,
            listen,
            https: https.unwrap_or((listen.ip(), next_port).into()),
            own_certificate,
            oidc: OidcSettings::load(flags.oidc, &file)?,
            backups,
            git: git::GitSettings::load(*flags.git, &file)?,
            consul: flags.consul.or(file.optional("consul", |at| at.parse_as("IP:PORT", "0.0.0.0:8500"))?),
            socket,
            agent_dir: path(flags.agent_dir, "agent-dir")?.unwrap_or_else(default_agent_dir),
            local_machines: None,
        })
    }
}

fn is_packaged() -> bool {
    User::from_uid(geteuid()).is_ok_and(|user| user.is_some_and(|user| user.name == SYSTEM_USER))
}

fn is_system() -> bool {
    geteuid().is_root() || is_packaged()
}

/// A server that someone starts by hand on a data folder of their choice, as for a trial, writes nowhere else.
fn usual_backup_dir(has_own_data_dir: bool) -> Option<PathBuf> {
    if has_own_data_dir && !is_packaged() {
        return None;
    }
    Some(if is_system() { SYSTEM_BACKUPS.into() } else { user_state_dir().join("backups") })
}

/// A package keeps the agents that it hands out apart from the one that this machine may run.
fn default_agent_dir() -> PathBuf {
    let beside =
        std::env::current_exe().ok().and_then(|program| program.parent().map(Path::to_owned)).unwrap_or_default();
    Some(beside.with_file_name("lib/fleetd")).filter(|packaged| packaged.is_dir()).unwrap_or(beside)
}

fn backup_interval(text: &str) -> Result<TimeOrNever, Problem> {
    match text.parse()? {
        TimeOrNever::Time(interval) if interval.as_secs() == 0 => {
            Err(Problem::new("backups must be at least a second apart").next("write it like 6h"))
        }
        interval => Ok(interval),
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
