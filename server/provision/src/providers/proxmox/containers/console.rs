//! Runs a script by typing it into a container's console, whose mode must be `shell`.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_shared::digest::{hex, random};
use fleetd_shared::limits;
use futures_util::{SinkExt, StreamExt};
use reqwest::{Method, Upgraded};
use tokio::time::{Instant, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::super::config::text;
use super::super::observe::Located;
use super::super::{Login, Proxmox};
use crate::providers::ProviderError::{Failed, Transient};
use crate::providers::{Ended, ProviderError, Result};

/// For the login, and for the shell's first answer.
const ANSWER_TIME: Duration = Duration::from_secs(60);
/// What is typed before the shell is there may be thrown away.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// A proxy in front of Proxmox may close a connection that is silent for longer.
const PING_INTERVAL: Duration = Duration::from_secs(20);
const PING: &str = "2";
/// A terminal drops the end of a long line. As base64, this many bytes make 76 characters.
const BYTES_IN_A_LINE: usize = 57;
/// Only the end of a script's output is of use.
const OUTPUT_KEPT: usize = 64 << 10;

struct Console {
    socket: WebSocketStream<Upgraded>,
    /// What it has shown since the last text that was waited for.
    screen: Vec<u8>,
}

/// termproxy's frame for what is typed. It may lose one that follows another at once.
fn typed(text: &str) -> String {
    format!("0:{}:{text}", text.len())
}

fn closed() -> ProviderError {
    Transient("the container's console has closed".into())
}

impl Console {
    async fn send(&mut self, message: &str) -> Result<()> {
        self.socket.send(Message::binary(message.to_owned())).await.map_err(|_| closed())
    }

    /// Gives what it has shown before `text`. Each time that it is silent for `interval`, `nudge` is sent.
    async fn wait_for(&mut self, text: &str, time: Duration, (nudge, interval): (&str, Duration)) -> Result<String> {
        let deadline = Instant::now() + time;
        while Instant::now() < deadline {
            if let Some(start) = self.screen.windows(text.len()).position(|window| window == text.as_bytes()) {
                let before = String::from_utf8_lossy(&self.screen[..start]).replace('\r', "");
                self.screen.drain(..start + text.len());
                return Ok(before);
            }
            self.screen.drain(..self.screen.len().saturating_sub(OUTPUT_KEPT));
            match timeout(interval, self.socket.next()).await {
                Err(_) => self.send(nudge).await?,
                Ok(Some(Ok(message))) => self.screen.extend_from_slice(&message.into_data()),
                Ok(_) => return Err(closed()),
            }
        }
        Err(Failed("the container's console has stopped answering; look at it in Proxmox".into()))
    }

    /// A terminal shows what is typed, so each sign is typed in a form that only the shell turns into it.
    async fn run(&mut self, script: &str) -> Result<Ended> {
        let word = hex(&random::<8>());
        let (say, sign) = (|what| format!("echo {word}\"\"-{what}"), |what| format!("{word}-{what}"));
        let ping = (PING, PING_INTERVAL);

        let probe = typed(&format!("unset HISTFILE; {}\n", say("here")));
        self.send(&probe).await?;
        self.wait_for(&sign("here"), ANSWER_TIME, (&probe, PROBE_INTERVAL)).await?;

        let lines: Vec<String> =
            script.as_bytes().chunks(BYTES_IN_A_LINE).map(|it| BASE64_STANDARD.encode(it) + "\n").collect();
        let pipeline = format!("head -n {} | base64 -d | sh", lines.len());
        self.send(&typed(&format!("exec sh -c 'stty -echo; {}; {pipeline}; {}'\n", say("ready"), say("code-$?."))))
            .await?;
        self.wait_for(&sign("ready"), ANSWER_TIME, ping).await?;

        self.send(&typed(&lines.concat())).await?;
        let output = self.wait_for(&sign("code-"), limits::FIRST_START_TIME, ping).await?;
        let code = self.wait_for(".", ANSWER_TIME, ping).await?;
        Ok(Ended { code: code.parse().map_err(|_| closed())?, output })
    }
}

impl Proxmox {
    pub(super) async fn run_on_console(&self, located: &Located, script: &str) -> Result<Ended> {
        let proxy = self.client.request(Method::POST, &format!("{}/termproxy", located.path), &[]).await?;
        let [user, ticket, port] = ["user", "ticket", "port"].map(|key| text(&proxy[key]).unwrap_or_default());
        let path = format!("{}/vncwebsocket", located.path);
        let upgraded = self.client.upgrade(&path, &[("port", port), ("vncticket", ticket.clone())]).await?;
        let socket = WebSocketStream::from_raw_socket(upgraded, Role::Client, None).await;
        let mut console = Console { socket, screen: Vec::new() };
        console.send(&format!("{user}:{ticket}\n")).await?;
        match console.wait_for("OK", ANSWER_TIME, (PING, PING_INTERVAL)).await {
            // It says nothing, and closes.
            Err(Transient(_)) if matches!(self.client.login, Login::Token(_)) => Err(Failed(
                "Proxmox did not let the token into the container's console, as it does not before its updates of April \
                 2026; update the node, give the site `ssh: root`, or enrol the node and declare its `is_node`"
                    .into(),
            )),
            Err(error) => Err(error),
            Ok(_) => console.run(script).await,
        }
    }
}
