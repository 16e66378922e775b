//! A UDP relay between one agent and the server, which loses and delays packets as a test tells it to.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fleetd_fuzz::Dice;

/// For each direction. Each packet is delayed by half to all of `delay_ms`, so their order changes too.
#[derive(Clone, Copy, Default)]
pub struct Weather {
    pub loss_percent: usize,
    pub delay_ms: usize,
}

pub struct Relay {
    pub address: SocketAddr,
    /// With the packets that were dropped.
    state: Arc<Mutex<(Weather, usize)>>,
}

impl Relay {
    pub fn to(server: SocketAddr) -> Self {
        Self::at([127, 0, 0, 1].into(), server)
    }

    /// It relays until it is dropped.
    pub fn at(ip: IpAddr, server: SocketAddr) -> Self {
        let socket = UdpSocket::bind((ip, 0)).unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(5))).unwrap();
        let relay = Self { address: socket.local_addr().unwrap(), state: Arc::default() };
        let (state, mut agent, mut buffer) = (Arc::downgrade(&relay.state), server, vec![0; 1 << 16]);
        let (mut dice, mut held) = (Dice::default(), Vec::<(Instant, Vec<u8>, SocketAddr)>::new());
        std::thread::spawn(move || {
            while let Some(state) = state.upgrade() {
                held.extract_if(.., |(due, ..)| *due <= Instant::now())
                    .for_each(|(_, packet, to)| drop(socket.send_to(&packet, to)));
                let Ok((size, from)) = socket.recv_from(&mut buffer) else { continue };
                agent = if from == server { agent } else { from };
                let (Weather { loss_percent, delay_ms }, dropped) = &mut *state.lock().unwrap();
                if dice.below(100) < *loss_percent {
                    *dropped += 1;
                    continue;
                }
                let delay = Duration::from_millis((*delay_ms - dice.below(*delay_ms / 2)) as u64);
                held.push((Instant::now() + delay, buffer[..size].into(), if from == server { agent } else { server }));
            }
        });
        relay
    }

    pub fn set(&self, weather: Weather) {
        self.state.lock().unwrap().0 = weather;
    }

    pub fn cut(&self, is_cut: bool) {
        self.set(Weather { loss_percent: if is_cut { 100 } else { 0 }, delay_ms: 0 });
    }

    pub fn dropped(&self) -> usize {
        self.state.lock().unwrap().1
    }
}
