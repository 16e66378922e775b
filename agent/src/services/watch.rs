//! Notices changes to the files that services come from.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::time::{sleep, timeout};

use super::Catalog;

/// Lets an editor finish its renames.
const SETTLE: Duration = Duration::from_millis(5);
/// Catches what inotify cannot see, such as a change behind a link, or a new address.
const RESCAN: Duration = Duration::from_secs(60);

pub(crate) async fn watch(catalog: &Catalog) {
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
