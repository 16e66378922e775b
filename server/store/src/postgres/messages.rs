//! Messages between servers, which so need no route to each other. The table is unlogged, so no message costs an fsync.

use sqlx::{query, query_as};
use tokio::time::timeout;

use super::{POLL, Postgres, timed};
use crate::{Result, ServerId};

pub(super) fn channel(server: ServerId) -> String {
    format!("fleetd_mail_{}", server.0)
}

/// A message is sealed with this, so that it opens only between the same two servers.
fn place(from: ServerId, to: ServerId) -> String {
    format!("mail/{from}/{to}")
}

impl Postgres {
    pub async fn send_messages(&self, messages: Vec<(ServerId, Vec<u8>)>) -> Result<()> {
        let mut recipients = Vec::new();
        let mut sealed = Vec::new();
        for (to, message) in messages {
            recipients.push(to.0);
            sealed.push(self.cipher.seal(&place(self.server, to), message));
        }
        let insert = query(
            "WITH posted AS (
               INSERT INTO fleetd_mail (sender, recipient, sealed) SELECT $1, * FROM unnest($2::integer[], $3::bytea[])
               RETURNING recipient)
             SELECT pg_notify('fleetd_mail_' || recipient, '') FROM posted GROUP BY recipient",
        );
        timed(insert.bind(self.server.0).bind(recipients).bind(sealed).execute(&self.pool)).await.map(drop)
    }

    pub async fn receive_messages(&self) -> Vec<(ServerId, Vec<u8>)> {
        let _ = timeout(POLL, self.messages_arrived.notified()).await;
        self.take_messages()
            .await
            .inspect_err(|error| log::debug!("cannot read messages from other servers: {error}"))
            .unwrap_or_default()
    }

    /// A message that has waited too long is thrown away, because its sender has given up on it.
    async fn take_messages(&self) -> Result<Vec<(ServerId, Vec<u8>)>> {
        let take = query_as(
            "WITH taken AS (
               DELETE FROM fleetd_mail WHERE recipient = $1 OR posted < now() - interval '1 minute' RETURNING *)
             SELECT sender, sealed FROM taken
             WHERE recipient = $1 AND posted > now() - interval '8 seconds' ORDER BY number",
        );
        let messages: Vec<(i32, Vec<u8>)> = timed(take.bind(self.server.0).fetch_all(&self.pool)).await?;
        let open =
            |(from, sealed)| Ok((ServerId(from), self.cipher.open(&place(ServerId(from), self.server), sealed)?));
        messages.into_iter().map(open).collect()
    }
}
