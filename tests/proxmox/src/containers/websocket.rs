//! The WebSocket to a console: the upgrade, the ticket line, and the messages that carry what is typed.

use std::sync::Arc;

use axum::body::Body;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::{FutureExt, SinkExt, Stream, StreamExt};
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Response, header};
use hyper_util::rt::TokioIo;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde_json::Value;
use tokio::sync::mpsc::unbounded_channel;
use tokio::task::spawn_blocking;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::console::{PATIENCE, Proxy};
use super::terminal::Terminal;
use crate::Shared;

const FRAME_LIMIT: usize = 128 << 10;
/// termproxy reads this much at a time.
const READ_SIZE: usize = 4096;
/// From RFC 6455.
const KEY_SUFFIX: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";

pub(crate) struct Upgrade {
    headers: HeaderMap,
    connection: OnUpgrade,
}

impl Upgrade {
    pub fn asked_by<B>(request: &mut hyper::Request<B>) -> Option<Self> {
        let is_asked =
            request.uri().path().ends_with("/vncwebsocket") && request.headers().contains_key(header::UPGRADE);
        is_asked.then(|| Self { headers: request.headers().clone(), connection: hyper::upgrade::on(request) })
    }

    /// `data` is the answer that the request would have had otherwise.
    pub fn accept(self, shared: Arc<Shared>, data: &Value) -> Result<Response<Body>, String> {
        let text = |name| self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let (protocol, version) = (text(header::UPGRADE), text(header::SEC_WEBSOCKET_VERSION));
        if !protocol.eq_ignore_ascii_case("websocket") {
            return Err(format!("unable to upgrade to protocol '{protocol}'"));
        }
        if version != "13" {
            return Err(format!("unsupported websocket-version '{version}'"));
        }
        let key = self.headers.get(header::SEC_WEBSOCKET_KEY).ok_or("missing websocket-key")?;
        let port: u16 = data["port"].as_str().and_then(|port| port.parse().ok()).unwrap_or_default();
        let proxy = shared.cluster().consoles.proxies.remove(&port);
        let proxy = proxy.ok_or_else(|| format!("connect to 'localhost:{port}' failed: Connection refused"))?;
        let _ = proxy.news.send(Ok(()));

        let proof = STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &[key.as_bytes(), KEY_SUFFIX].concat()));
        let mut response = Response::builder()
            .status(101)
            .header(header::UPGRADE, "websocket")
            .header(header::CONNECTION, "upgrade")
            .header(header::SEC_WEBSOCKET_ACCEPT, proof);
        if let Some(protocols) = self.headers.get(header::SEC_WEBSOCKET_PROTOCOL) {
            response = response.header(header::SEC_WEBSOCKET_PROTOCOL, protocols);
        }
        tokio::spawn(async move { proxy.news.send(converse(shared, &proxy, self.connection).await) });
        response.body(Body::empty()).map_err(|error| error.to_string())
    }
}

/// However it ends, the connection just drops, with no close frame.
async fn converse(shared: Arc<Shared>, proxy: &Proxy, connection: OnUpgrade) -> Result<(), String> {
    let connection = TokioIo::new(connection.await.map_err(|error| error.to_string())?);
    let config = WebSocketConfig::default().max_frame_size(Some(FRAME_LIMIT)).max_message_size(Some(FRAME_LIMIT));
    let (mut sink, mut frames) = WebSocketStream::from_raw_socket(connection, Role::Server, Some(config)).await.split();

    let first = tokio::time::timeout(PATIENCE, first_line(&mut frames)).await;
    let (line, rest) = first.ok().flatten().ok_or("failed reading ticket")?;
    if !proxy.admits(&shared.cluster(), &line) {
        return Err("authentication request failed".into());
    }
    let holder = shared.clone();
    let _ = spawn_blocking(move || holder.wait_while_held("console")).await;
    sink.send(Message::binary(&b"OK"[..])).await.map_err(|error| error.to_string())?;

    let (follower, mut output) = unbounded_channel();
    let terminal = proxy.join(&shared, follower)?;
    let is_real = shared.guests.containers().is_some();
    let show_output = async {
        while let Some(bytes) = output.recv().await {
            sink.send(Message::binary(bytes)).await?;
        }
        if !is_real {
            sink.send(Message::binary(&b"\x1b[999H\r\n[EOF - dtach terminating]\r\n"[..])).await?;
        }
        Ok::<(), Error>(())
    };
    tokio::select! {
        _ = show_output => {}
        () = type_input(&mut frames, rest, &terminal) => {}
    }
    // This ends only dtach's client. The session stays.
    if is_real {
        terminal.close();
    }
    Ok(())
}

/// Frames mean nothing: the proxy sees one stream of bytes. `None` at its end.
async fn receive(frames: &mut (impl Stream<Item = Result<Message, Error>> + Unpin)) -> Option<Vec<u8>> {
    match frames.next().await?.ok()? {
        Message::Close(_) => None,
        data @ (Message::Text(_) | Message::Binary(_)) => Some(data.into_data().into()),
        _ => Some(Vec::new()),
    }
}

/// Returns the line, and what came after it.
async fn first_line(frames: &mut (impl Stream<Item = Result<Message, Error>> + Unpin)) -> Option<(Vec<u8>, Vec<u8>)> {
    let mut bytes = Vec::new();
    while bytes.len() < READ_SIZE {
        bytes.extend(receive(frames).await?);
        if let Some(end) = bytes.iter().position(|byte| *byte == b'\n') {
            return Some((bytes[..end].into(), bytes[end + 1..].into()));
        }
    }
    None
}

async fn type_input(
    frames: &mut (impl Stream<Item = Result<Message, Error>> + Unpin),
    mut arrived: Vec<u8>,
    terminal: &Arc<Terminal>,
) {
    let mut messages = Messages::default();
    loop {
        let typed: Vec<u8> = arrived.chunks(READ_SIZE).flat_map(|read| messages.typed_by(read)).collect();
        let terminal = terminal.clone();
        // If the program has ended, its last output still has to be shown.
        let _ = spawn_blocking(move || terminal.type_in(&typed)).await;
        let Some(first) = receive(frames).await else { return };
        arrived = first;
        while let Some(Some(more)) = receive(frames).now_or_never() {
            arrived.extend(more);
        }
    }
}

/// `0:LENGTH:BYTES` types, `1:COLUMNS:ROWS:` resizes, which changes nothing here, and all else is skipped. As with the
/// real termproxy, a message is lost if a read ends within its length.
#[derive(Default)]
struct Messages {
    /// How much of the present message is still to be typed.
    owed: usize,
    /// A message's first byte, if a read ended with it.
    kept: Option<u8>,
}

impl Messages {
    fn typed_by(&mut self, read: &[u8]) -> Vec<u8> {
        let bytes: Vec<u8> = self.kept.take().into_iter().chain(read.iter().copied()).collect();
        let (mut rest, mut typed) = (bytes.as_slice(), Vec::new());
        loop {
            let (data, after) = rest.split_at(self.owed.min(rest.len()));
            typed.extend(data);
            self.owed -= data.len();
            rest = match after {
                [] | [_] => {
                    self.kept = after.first().copied();
                    return typed;
                }
                [b'0', _, after @ ..] => {
                    let (length, after) = number(after);
                    self.owed = length;
                    after
                }
                [b'1', _, after @ ..] => number(number(after).1).1,
                [_, after @ ..] => after,
            };
        }
    }
}

/// The number before the next colon, or else 0, and what follows.
fn number(bytes: &[u8]) -> (usize, &[u8]) {
    let Some(end) = bytes.iter().position(|byte| *byte == b':') else { return (0, bytes) };
    (String::from_utf8_lossy(&bytes[..end]).parse().unwrap_or(0), &bytes[end + 1..])
}
