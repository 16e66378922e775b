//! QUIC endpoints for both ends of the link.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use quinn::crypto::rustls::{HandshakeData, QuicClientConfig, QuicServerConfig};
use quinn::{ClientConfig, Connection, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, TransportConfig};
use quinn_proto::{ConnectionId, ConnectionIdGenerator, InvalidCid};
use ring::hmac;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{NamedGroup, version::TLS13};
use socket2::{Domain, Socket, Type};

use crate::digest::{Digest, random};
use crate::identity::{Fingerprint, Identity};
use crate::limits;
use crate::tls::{self, Pin, Verifier};
use crate::wire::PROTOCOLS;

/// Only a backstop: heartbeats notice a dead peer sooner.
const IDLE_TIMEOUT: Duration = Duration::from_secs(150);
const UDP_BUFFER: usize = 4 << 20;
/// Jobs that the server may have open on one agent.
const JOB_STREAMS: u32 = 32;

/// `restart_secret` must outlive the process: with it, a restarted server resets old links at their next packet.
pub fn server(identities: &[Identity], restart_secret: &[u8], listen: SocketAddr) -> Result<Endpoint> {
    let derive =
        |purpose: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, Digest::of([restart_secret, purpose].concat()).as_bytes());
    let mut endpoint = EndpointConfig::new(Arc::new(derive(b"reset")));
    let ids = ConnectionIds(derive(b"connection id"));
    endpoint.cid_generator(move || Box::new(ids.clone()));
    endpoint.min_reset_interval(Duration::from_micros(50));

    let socket = bind(listen).with_context(|| format!("cannot listen on {listen} (UDP)"))?;
    Ok(Endpoint::new(endpoint, Some(server_config(identities)?), socket, Arc::new(TokioRuntime))?)
}

/// Each agent is shown the key that it pins, if that is among these, and otherwise the first.
pub fn server_config(identities: &[Identity]) -> Result<ServerConfig> {
    let certified = |identity: &Identity| {
        let key = CertifiedKey::from_der(vec![identity.certificate()], identity.private_key(), &provider());
        key.map(|key| (server_name(identity.fingerprint()), Arc::new(key)))
    };
    let mut tls = rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(Verifier::new(Pin::AnyKey))
        .with_cert_resolver(Arc::new(KeysByName(identities.iter().map(certified).collect::<Result<_, _>>()?)));
    tls.alpn_protocols = protocols();
    // Without tickets there is no resumption and no 0-RTT, so nothing can be replayed.
    tls.send_tls13_tickets = 0;
    let mut server = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    server.transport_config(transport(1)?).max_incoming(limits::HANDSHAKES * 4);
    Ok(server)
}

#[derive(Debug)]
struct KeysByName(Vec<(String, Arc<CertifiedKey>)>);

impl ResolvesServerCert for KeysByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let asked = self.0.iter().find(|(name, _)| Some(name.as_str()) == hello.server_name());
        asked.or(self.0.first()).map(|(_, key)| key.clone())
    }
}

/// What an agent dials by, so that a server that has several keys knows which one to show.
pub fn server_name(pinned: Fingerprint) -> String {
    let digits = pinned.to_string();
    format!("{}.{}.fleetd", &digits[..32], &digits[32..])
}

/// The key that the agent said it pins.
pub fn pinned_key(connection: &Connection) -> Option<Fingerprint> {
    let name = connection.handshake_data()?.downcast::<HandshakeData>().ok()?.server_name?;
    name.strip_suffix(".fleetd")?.replace('.', "").parse().ok()
}

/// Ids that a restarted server recognises as its own, and so answers with a reset.
///
/// quinn's keyed ids have only three random bytes. With thousands of agents, some old ids then belong to new links
/// after a restart, and their agents get no reset.
#[derive(Clone)]
struct ConnectionIds(hmac::Key);

impl ConnectionIds {
    const RANDOM: usize = 8;
    const TAG: usize = 4;

    fn with_tag(&self, nonce: &[u8]) -> ConnectionId {
        ConnectionId::new(&[nonce, &hmac::sign(&self.0, nonce).as_ref()[..Self::TAG]].concat())
    }
}

impl ConnectionIdGenerator for ConnectionIds {
    fn generate_cid(&mut self) -> ConnectionId {
        self.with_tag(&random::<{ Self::RANDOM }>())
    }

    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        id.get(..Self::RANDOM).filter(|nonce| self.with_tag(nonce) == *id).map(drop).ok_or(InvalidCid)
    }

    fn cid_len(&self) -> usize {
        Self::RANDOM + Self::TAG
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

/// The handshake fails, before anything is sent, unless the server holds `server_key`.
pub fn client(identity: &Identity, server_key: Fingerprint) -> Result<ClientConfig> {
    let mut tls = rustls::ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Verifier::new(Pin::Key(server_key)))
        .with_client_auth_cert(vec![identity.certificate()], identity.private_key())?;
    tls.alpn_protocols = protocols();
    tls.resumption = rustls::client::Resumption::disabled();
    let mut client = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    client.transport_config(transport(JOB_STREAMS)?);
    Ok(client)
}

/// The key that the peer proved to hold.
pub fn peer_key(connection: &Connection) -> Option<Fingerprint> {
    let chain = connection.peer_identity()?.downcast::<Vec<CertificateDer<'static>>>().ok()?;
    Fingerprint::of_certificate(chain.first()?).ok()
}

fn protocols() -> Vec<Vec<u8>> {
    PROTOCOLS.iter().map(|name| name.as_bytes().to_vec()).collect()
}

/// X25519 alone halves the cost of a handshake.
fn provider() -> Arc<CryptoProvider> {
    let mut provider = tls::provider();
    provider.kx_groups.retain(|group| group.name() == NamedGroup::X25519);
    Arc::new(provider)
}

fn transport(peer_streams: u32) -> Result<Arc<TransportConfig>> {
    let mut transport = TransportConfig::default();
    transport
        .max_concurrent_bidi_streams(peer_streams.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window((256u32 << 10).into())
        .receive_window((1u32 << 20).into())
        .send_window(1 << 20)
        // Probing for a larger packet costs every link several round trips, and most messages are small.
        .mtu_discovery_config(None)
        // Each link would keep a buffer for the largest batch of packets that it has ever sent.
        .enable_segmentation_offload(false)
        .max_idle_timeout(Some(IDLE_TIMEOUT.try_into()?));
    Ok(Arc::new(transport))
}

fn bind(address: SocketAddr) -> std::io::Result<std::net::UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_recv_buffer_size(UDP_BUFFER)?;
    socket.set_send_buffer_size(UDP_BUFFER)?;
    if socket.recv_buffer_size()? < UDP_BUFFER {
        log::info!("UDP buffers are small; for thousands of agents, set the sysctl net.core.rmem_max={UDP_BUFFER}");
    }
    socket.bind(&address.into())?;
    Ok(socket.into())
}

#[cfg(test)]
mod tests {
    use rustls::sign::SingleCertAndKey;

    use super::*;

    async fn handshake(server_identity: &Identity, client: ClientConfig) -> Option<Fingerprint> {
        let loopback = "127.0.0.1:0".parse().unwrap();
        let server = server(std::slice::from_ref(server_identity), b"secret", loopback).unwrap();
        let endpoint = Endpoint::client(loopback).unwrap();
        let dialling = endpoint.connect_with(client, server.local_addr().unwrap(), "fleetd").unwrap();
        let (_dialled, accepted) = tokio::join!(dialling, async { server.accept().await.unwrap().await });
        peer_key(&accepted.ok()?)
    }

    #[test]
    fn connection_ids_are_recognised_by_their_key_and_do_not_repeat() {
        let [mut ours, other] = [b"a", b"b"].map(|key| ConnectionIds(hmac::Key::new(hmac::HMAC_SHA256, key)));
        let ids: std::collections::HashSet<ConnectionId> = (0..50_000).map(|_| ours.generate_cid()).collect();
        assert_eq!(ids.len(), 50_000);
        assert!(ids.iter().take(10).all(|id| ours.validate(id).is_ok() && other.validate(id).is_err()));
    }

    #[tokio::test]
    async fn each_side_learns_the_others_key_and_a_wrong_pin_fails() {
        let (server, agent) = (Identity::generate(), Identity::generate());
        let right = client(&agent, server.fingerprint()).unwrap();
        assert_eq!(handshake(&server, right).await, Some(agent.fingerprint()));
        let wrong = client(&agent, agent.fingerprint()).unwrap();
        assert_eq!(handshake(&server, wrong).await, None);
    }

    #[tokio::test]
    async fn a_certificate_without_its_private_key_proves_nothing() {
        let (server, owner, other) = (Identity::generate(), Identity::generate(), Identity::generate());
        let signer = provider().key_provider.load_private_key(other.private_key()).unwrap();
        let mismatched = SingleCertAndKey::from(CertifiedKey::new(vec![owner.certificate()], signer));
        let mut tls = rustls::ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .unwrap()
            .dangerous()
            .with_custom_certificate_verifier(Verifier::new(Pin::Key(server.fingerprint())))
            .with_client_cert_resolver(Arc::new(mismatched));
        tls.alpn_protocols = protocols();
        let client = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
        assert_eq!(handshake(&server, client).await, None);
    }
}
