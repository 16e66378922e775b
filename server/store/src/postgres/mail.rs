//! Letters between servers, which so need no route to each other. The table is unlogged, so no letter costs an fsync.

use sqlx::{query, query_as};
use tokio::time::timeout;

use super::{POLL, Postgres, timed};
use crate::{Result, ServerId};

pub(super) fn channel(server: ServerId) -> String {
    format!("fleetd_mail_{}", server.0)
}

fn place(from: ServerId, to: ServerId) -> String {
    format!("mail/{from}/{to}")
}

impl Postgres {
    pub async fn post(&self, letters: Vec<(ServerId, Vec<u8>)>) -> Result<()> {
        let seal = |(to, letter): (ServerId, _)| (to.0, self.cipher.seal(&place(self.server, to), letter));
        let (recipients, sealed): (Vec<_>, Vec<_>) = letters.into_iter().map(seal).collect();
        let post = query(
            "WITH posted AS (
               INSERT INTO fleetd_mail (sender, recipient, sealed) SELECT $1, * FROM unnest($2::integer[], $3::bytea[])
               RETURNING recipient)
             SELECT pg_notify('fleetd_mail_' || recipient, '') FROM posted GROUP BY recipient",
        );
        timed(post.bind(self.server.0).bind(recipients).bind(sealed).execute(&self.pool)).await.map(drop)
    }

    pub async fn await_mail(&self) -> Vec<(ServerId, Vec<u8>)> {
        let _ = timeout(POLL, self.mail_stirred.notified()).await;
        self.take_mail().await.inspect_err(|error| log::debug!("no mail: {error}")).unwrap_or_default()
    }

    /// A letter that has waited too long is thrown away, because its sender has given up on it.
    async fn take_mail(&self) -> Result<Vec<(ServerId, Vec<u8>)>> {
        let take = query_as(
            "WITH taken AS (
               DELETE FROM fleetd_mail WHERE recipient = $1 OR posted < now() - interval '1 minute' RETURNING *)
             SELECT sender, sealed FROM taken
             WHERE recipient = $1 AND posted > now() - interval '8 seconds' ORDER BY number",
        );
        let letters: Vec<(i32, Vec<u8>)> = timed(take.bind(self.server.0).fetch_all(&self.pool)).await?;
        let open =
            |(from, sealed)| Ok((ServerId(from), self.cipher.open(&place(ServerId(from), self.server), sealed)?));
        letters.into_iter().map(open).collect()
    }
}
