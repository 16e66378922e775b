//! A few host metrics for Prometheus, under node_exporter's names. Off unless `--metrics-listen` is given.

use std::fmt::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result};
use sysinfo::{Disks, Networks, System};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::host::container::Container;
use crate::host::{boot, resources};

const SCRAPES_AT_ONCE: usize = 8;
const SCRAPE_TIME: Duration = Duration::from_secs(10);
const REQUEST_BYTES: u64 = 8192;

/// Starts serving, and returns the port.
pub(crate) async fn start(address: SocketAddr) -> Result<u16> {
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot serve metrics on {address}"))?;
    let slots = Arc::new(Semaphore::new(SCRAPES_AT_ONCE));
    let port = listener.local_addr()?.port();
    tokio::spawn(async move {
        while let Ok(slot) = slots.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    drop(tokio::spawn(async move { (timeout(SCRAPE_TIME, answer(stream)).await, slot).0 }))
                }
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    });
    Ok(port)
}

async fn answer(mut stream: TcpStream) -> Result<()> {
    let mut lines = BufReader::new((&mut stream).take(REQUEST_BYTES)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let (status, body) = match request.split([' ', '?']).take(2).collect::<Vec<_>>()[..] {
        ["GET", "/metrics"] => ("200 OK", tokio::task::spawn_blocking(collect).await?),
        _ => ("404 Not Found", "Metrics are at /metrics.\n".into()),
    };
    let head =
        format!("Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close", body.len());
    Ok(stream.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}").as_bytes()).await?)
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn family(&mut self, name: &str, samples: impl IntoIterator<Item = (String, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# TYPE {name} {kind}");
        // A file system that is mounted twice at one place must not give one series twice.
        for (labels, value) in samples.into_iter().collect::<std::collections::BTreeMap<_, _>>() {
            let _ = writeln!(self.0, "{name}{labels} {value}");
        }
    }

    fn single(&mut self, name: &str, value: f64) {
        self.family(name, [(String::new(), value)]);
    }
}

fn label(name: &str, value: &str) -> String {
    format!("{{{name}=\"{}\"}}", value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

fn boot_time() -> Option<f64> {
    // It is worked out once, because an alert takes any change for a reboot.
    static OF_CONTAINER: LazyLock<Option<f64>> =
        LazyLock::new(|| Some((jiff::Timestamp::now() - boot::uptime().ok()?).as_second() as f64));
    if Container::current().is_some() { *OF_CONTAINER } else { System::boot_time().ok().map(|time| time as f64) }
}

fn collect() -> String {
    let mut page = Page::default();
    page.family("node_uname_info", System::host_name().map(|name| (label("nodename", &name), 1.0)));
    page.family("node_boot_time_seconds", boot_time().map(|time| (String::new(), time)));
    if let Ok(load) = System::load_average() {
        page.single("node_load1", load.one);
        page.single("node_load5", load.five);
        page.single("node_load15", load.fifteen);
    }
    let memory = resources::memory(Path::new("/"));
    page.single("node_memory_MemTotal_bytes", memory.total as f64);
    page.single("node_memory_MemAvailable_bytes", memory.available as f64);
    if let Ok(mut disks) = Disks::new() {
        disks.refresh(false);
        let each = || disks.iter().map(|disk| (label("mountpoint", &disk.mount_point().to_string_lossy()), disk));
        page.family("node_filesystem_size_bytes", each().map(|(at, disk)| (at, disk.total_space() as f64)));
        page.family("node_filesystem_avail_bytes", each().map(|(at, disk)| (at, disk.available_space() as f64)));
    }
    if let Ok(mut networks) = Networks::new() {
        networks.refresh(false);
        let each = || networks.iter().map(|(name, data)| (label("device", &name.to_string_lossy()), data));
        page.family("node_network_receive_bytes_total", each().map(|(at, data)| (at, data.total_received() as f64)));
        page.family(
            "node_network_transmit_bytes_total",
            each().map(|(at, data)| (at, data.total_transmitted() as f64)),
        );
    }
    page.0
}
