//! A UDP relay on loopback between one agent and the server, which a test can cut.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

pub struct Relay {
    pub address: SocketAddr,
    is_cut: Arc<AtomicBool>,
}

impl Relay {
    /// It relays until it is dropped.
    pub fn to(server: SocketAddr) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        let relay = Self { address: socket.local_addr().unwrap(), is_cut: Arc::default() };
        let (is_cut, mut agent, mut buffer) = (Arc::downgrade(&relay.is_cut), server, vec![0; 1 << 16]);
        std::thread::spawn(move || {
            while is_cut.strong_count() > 0 {
                let Ok((size, from)) = socket.recv_from(&mut buffer) else { continue };
                agent = if from == server { agent } else { from };
                if is_cut.upgrade().is_some_and(|is_cut| !is_cut.load(SeqCst)) {
                    let _ = socket.send_to(&buffer[..size], if from == server { agent } else { server });
                }
            }
        });
        relay
    }

    pub fn cut(&self, is_cut: bool) {
        self.is_cut.store(is_cut, SeqCst);
    }
}
