//! Which server a command goes to.

use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use fleetd_daemon::config::{SYSTEM_SOCKET, user_socket};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

use crate::dev_fleet::DevFleet;
use crate::exit::bad_input;
use crate::login::{self, Logins};

/// A socket or a URL, as `--server` takes them. `directory` is the one from `-C`.
pub fn choose(given: Option<&Path>, directory: Option<&Path>) -> Result<Address> {
    let given = given.map(Address::parse).transpose()?;
    let Some(dev) = DevFleet::load()? else { return given.map_or_else(usual_server, Ok) };
    let situation = Situation {
        given,
        is_in_its_folder: dev.holds(directory),
        has_stopped: dev.has_stopped(),
        other_here: running_here().find(|socket| Address::Socket(socket.clone()) != dev.server),
    };
    beside_dev_fleet(dev, situation).map_err(bad_input)
}

#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Address {
    Socket(PathBuf),
    /// As [`login::origin`] gives it.
    Https(String),
}

impl Address {
    /// A URL, `HOST:PORT` as `fleetd login` takes it, or else a path.
    fn parse(given: &Path) -> Result<Self> {
        let text = given.to_string_lossy();
        let is_remote = text.contains("://") || (text.contains(':') && !text.contains('/') && !given.exists());
        Ok(if is_remote { Self::Https(login::origin(&text)?) } else { Self::Socket(given.into()) })
    }
}

fn usual_server() -> Result<Address> {
    if let Some(socket) = running_here().next() {
        return Ok(Address::Socket(socket));
    }
    if let Some(origin) = Logins::load()?.last {
        return Ok(Address::Https(origin));
    }
    // A system server that this user may not use is named only if there is no other.
    if try_socket(SYSTEM_SOCKET.as_ref()).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
        return Ok(Address::Socket(SYSTEM_SOCKET.into()));
    }
    bail!("no server is running here; start `fleetd server` or `fleetd dev`, or run `fleetd login URL`")
}

/// What decides whether a command may be meant for the dev fleet.
struct Situation {
    given: Option<Address>,
    is_in_its_folder: bool,
    has_stopped: bool,
    /// Another server that runs on this machine.
    other_here: Option<PathBuf>,
}

/// A command that may be meant for the dev fleet goes there or nowhere.
fn beside_dev_fleet(dev: DevFleet, situation: Situation) -> Result<Address, String> {
    let Situation { given, is_in_its_folder, has_stopped, other_here } = situation;
    if let Some(given) = given {
        if is_in_its_folder && given != dev.server && !dev.logins.contains(&given) {
            return Err("this is the directory of `fleetd dev`, and --server or FLEETD_SERVER names another server; \
                        leave that out, or change to that server's fleet directory"
                .into());
        }
        return Ok(given);
    }
    if has_stopped {
        return Err("`fleetd dev` has stopped, and a command that may be meant for it goes to no other server; start \
                    it again, name a server with --server, or run `fleetd dev --forget` to use your usual one again"
            .into());
    }
    match other_here {
        Some(other) if !is_in_its_folder => Err(format!(
            "this command could be meant for `fleetd dev` or for the server at {}; name one with --server or \
             FLEETD_SERVER",
            other.display()
        )),
        _ => Ok(dev.server),
    }
}

/// The sockets of the servers that run on this machine, in the order of preference.
pub fn running_here() -> impl Iterator<Item = PathBuf> {
    let own = ["server", "dev"].into_iter().filter_map(|name| user_socket(name).ok());
    std::iter::once(PathBuf::from(SYSTEM_SOCKET)).chain(own).filter(|socket| try_socket(socket).is_ok())
}

/// Whether a server listens there. This must not block, as it would once a frozen server's queue is full.
pub fn try_socket(path: &Path) -> io::Result<()> {
    let ours = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC, None)?;
    match connect(ours.as_raw_fd(), &UnixAddr::new(path)?) {
        Ok(()) | Err(Errno::EAGAIN) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_system_server_never_gets_what_may_be_meant_for_the_dev_fleet() {
        let (dev_socket, system) = (Address::Socket("/dev.sock".into()), Address::Socket(SYSTEM_SOCKET.into()));
        let chosen = |given: Option<&Address>, is_in_its_folder, has_stopped| {
            let dev = DevFleet { server: dev_socket.clone(), folder: None, logins: Vec::new() };
            let other_here = Some(SYSTEM_SOCKET.into());
            beside_dev_fleet(dev, Situation { given: given.cloned(), is_in_its_folder, has_stopped, other_here }).ok()
        };
        assert_eq!(chosen(None, true, false), Some(dev_socket.clone()));
        assert_eq!(
            [chosen(None, false, false), chosen(None, false, true), chosen(None, true, true)],
            [None, None, None]
        );
        assert_eq!(chosen(Some(&system), true, false), None);
        assert_eq!(chosen(Some(&system), false, true), Some(system.clone()));
    }
}
