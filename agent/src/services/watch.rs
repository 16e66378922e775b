//! Notices changes to the files that services come from, and to the machine's addresses.

use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::socket::{AddressFamily, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, socket};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::time::{sleep, timeout};

use super::Catalog;

/// Lets an editor finish its renames.
const SETTLE: Duration = Duration::from_millis(5);
/// An old address usually goes just before the new one comes.
const ADDRESS_SETTLE: Duration = Duration::from_millis(500);
/// Catches what inotify cannot see, such as a change behind a link.
const RESCAN: Duration = Duration::from_secs(60);

pub(crate) async fn watch(catalog: &Catalog) {
    let addresses = async {
        let Err(error) = watch_addresses(catalog).await;
        log::debug!("cannot watch the addresses, so they are read once a minute: {error}");
    };
    tokio::join!(watch_files(catalog), addresses);
}

/// QUIC carries the link over to a new address, so nothing else would tell the server of it.
async fn watch_addresses(catalog: &Catalog) -> io::Result<Infallible> {
    const GROUPS: u32 = (nix::libc::RTMGRP_IPV4_IFADDR | nix::libc::RTMGRP_IPV6_IFADDR) as u32;
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let netlink = socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkRoute)?;
    bind(netlink.as_raw_fd(), &NetlinkAddr::new(0, GROUPS))?;
    let mut changes = Receiver::from_owned_fd_unchecked(netlink)?;
    loop {
        // An error here means that changes were missed, which is as good as hearing of one.
        let _ = changes.read(&mut [0; 64]).await;
        sleep(ADDRESS_SETTLE).await;
        while changes.try_read(&mut [0; 64]).is_ok() {}
        catalog.rescan();
    }
}

async fn watch_files(catalog: &Catalog) {
    loop {
        if let Err(error) = watch_with_inotify(catalog).await {
            log::warn!("cannot watch the service files, so they are read once a minute: {error}");
        }
        sleep(RESCAN).await;
        catalog.rescan();
    }
}

async fn watch_with_inotify(catalog: &Catalog) -> io::Result<()> {
    use AddWatchFlags as Event;
    let events = Event::IN_CLOSE_WRITE
        | Event::IN_ATTRIB
        | Event::IN_CREATE
        | Event::IN_DELETE
        | Event::IN_MOVED_FROM
        | Event::IN_MOVED_TO;
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    let mut changes = Receiver::from_owned_fd_unchecked(inotify.as_fd().try_clone_to_owned()?)?;
    loop {
        // Watched again each time, because the folder may have been made or replaced.
        let with_parents = catalog.folders.iter().flat_map(|folder| folder.path.ancestors().take(2));
        for folder in with_parents.chain([catalog.data_dir.as_path()]) {
            let _ = inotify.add_watch(folder, events);
        }
        catalog.rescan();
        if let Ok(read) = timeout(RESCAN, changes.read(&mut [0; 4096])).await {
            read?;
            sleep(SETTLE).await;
            while inotify.read_events().is_ok() {}
        }
    }
}
