//! A console that a test opens itself, over the real WebSocket and with the token.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::{Message, WebSocket};

use crate::{StandIn, TOKEN};

type Connection = StreamOwned<ClientConnection, TcpStream>;

/// The example in RFC 6455.
const KEY: &str = "dGhlIHNhbXBsZSBub25jZQ==";
const PROOF: &str = "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=";

pub struct Console {
    socket: WebSocket<Connection>,
    unread: String,
}

impl StandIn {
    /// For a container on `pve-01`.
    pub fn open_console(&self, vmid: u32) -> anyhow::Result<Console> {
        let proxy = self.send(&format!("POST lxc/{vmid}/termproxy")).map_err(|why| anyhow!(why))?;
        let [user, ticket] = ["user", "ticket"].map(|key| proxy[key].as_str().unwrap_or_default());
        let encoded: String = form_urlencoded::byte_serialize(ticket.as_bytes()).collect();
        let mut connection = self.connect()?;
        write!(
            connection,
            "GET /api2/json/nodes/pve-01/lxc/{vmid}/vncwebsocket?port={}&vncticket={encoded} HTTP/1.1\r\n\
             Host: localhost\r\nAuthorization: PVEAPIToken={TOKEN}\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\
             Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {KEY}\r\n\r\n",
            proxy["port"]
        )?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            let mut byte = [0];
            connection.read_exact(&mut byte)?;
            head.push(byte[0].into());
        }
        ensure!(head.starts_with("HTTP/1.1 101") && head.contains(PROOF), "the upgrade was refused: {head}");

        let socket = WebSocket::from_raw_socket(connection, Role::Client, None);
        let mut console = Console { socket, unread: String::new() };
        console.socket.send(Message::text(format!("{user}:{ticket}\n")))?;
        console.read_until("OK")?;
        Ok(console)
    }

    #[allow(deprecated)] // ring, as in fleetd itself
    fn connect(&self) -> anyhow::Result<Connection> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.certificate.as_bytes())?)?;
        let config = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let stream = TcpStream::connect(self.address)?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        Ok(StreamOwned::new(ClientConnection::new(Arc::new(config), "localhost".try_into()?)?, stream))
    }
}

impl Console {
    pub fn type_in(&mut self, text: &str) -> anyhow::Result<()> {
        Ok(self.socket.send(Message::text(format!("0:{}:{text}", text.len())))?)
    }

    /// Returns what was shown since the last call, up to and with `text`.
    pub fn read_until(&mut self, text: &str) -> anyhow::Result<String> {
        loop {
            if let Some(start) = self.unread.find(text) {
                return Ok(self.unread.drain(..start + text.len()).collect());
            }
            let frame =
                self.socket.read().with_context(|| format!("it ended before `{text}`, with {:?}", self.unread))?;
            self.unread += &String::from_utf8_lossy(&frame.into_data());
        }
    }
}
