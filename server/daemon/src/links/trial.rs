//! A new agent program shows that it can link and answer. Nothing is stored, and the machine's real link stays as it is.

use anyhow::{Result, ensure};
use fleetd_shared::limits;
use fleetd_shared::state::Call;
use fleetd_shared::wire::{self, Farewell, Json, Notice, Reply, Report, Request, WireError};
use quinn::{Connection, RecvStream, SendStream};

use crate::api::KeyState;

pub(super) async fn hear(
    connection: &Connection,
    key: Option<KeyState>,
    mut send: SendStream,
    mut receive: RecvStream,
) -> Result<()> {
    ensure!(key == Some(KeyState::Accepted), "a trial needs a key that is accepted");
    wire::send(&mut send, &Notice::Admitted { heartbeat_ms: limits::HANDSHAKE_TIME.as_millis() as u32 }).await?;
    let Report::Facts { grains, services } = wire::receive(&mut receive, limits::AGENT_FRAME).await? else {
        return Err(WireError::Unexpected.into());
    };
    ensure!(grains.size() <= limits::GRAINS, "its grains are over their limit");
    grains.open().and(services.open())?;

    let (mut send, mut receive) = connection.open_bi().await?;
    wire::send(&mut send, &Request::Call(Json::new(&Call::new("test.ping")))).await?;
    ensure!(matches!(wire::receive(&mut receive, limits::AGENT_FRAME).await?, Reply::Returned(_)), "it failed a ping");
    Farewell::Proven.close(connection);
    Ok(())
}
