//! The handlers of the routes that are about the server itself.

use std::fs::File;
use std::sync::Arc;

use fleetd_shared::secret::Secret;

use super::Route;
use super::info;
use super::route::bind;
use crate::api::{Action, Caller, Sealed, routes};
use crate::error::{Error, Result};
use crate::http::server::{Server, to_the_end};
use crate::rotation;
use crate::viewers::HasContent;

pub(super) fn routes() -> Vec<Route> {
    vec![
        bind(routes::INFO, async |server, (), caller| Ok(super::planners::narrowed(info::info(&server, caller).await)))
            .within_scope(),
        bind(routes::AUDIT, async |server, query, caller| server.audit_page(query, &caller).await).within_scope(),
        bind(routes::DESTINATIONS, async |server, (), caller: Caller| {
            // An empty list would hide that the revision which declares them is lost.
            server.registry.revisions.open_newest().await?;
            Ok(server.notifier.list().seen_by(caller.role))
        }),
        bind(routes::TEST_DESTINATIONS, |server, request, caller| {
            to_the_end(async move { server.notifier.test(request, &caller).await })
        }),
        bind(routes::TOKENS, async |server, (), _: Caller| Ok(server.tokens.list())),
        bind(routes::CREATE_TOKEN, |server, request, caller| {
            to_the_end(async move { server.tokens.create(request, &caller).await })
        }),
        bind(routes::RENEW_TOKEN, |server, (name, life): (String, _), caller| {
            to_the_end(async move { server.tokens.renew(&name, life, &caller).await })
        }),
        bind(routes::REVOKE_TOKEN, |server, name: String, caller| {
            to_the_end(async move { server.tokens.revoke(&name, &caller).await })
        }),
        bind(routes::SEAL_SECRET, async |server, request, caller| server.scopes.seal(request, &caller).await)
            .within_scope(),
        bind(routes::OPEN_SECRET, open_secret),
        bind(routes::BACKUP, back_up),
        bind(routes::ROTATE, |server, request, caller| {
            to_the_end(async move {
                rotation::rotate(&server.keyring, &server.registry, &server.links, &server.audit, request, &caller)
                    .await
            })
        }),
    ]
}

async fn open_secret(server: Arc<Server>, Sealed { sealed }: Sealed, caller: Caller) -> Result<Secret> {
    let secret = server.keyring.keys().secrets.open(&sealed).map_err(|cause| Error::Invalid(cause.into()))?;
    let published = server.registry.revisions.loaded().newest();
    let mut known = published.iter().flat_map(|revision| &revision.secrets.sealed);
    let name = known.find(|(_, known)| known.trim() == sealed.trim()).map(|(name, _)| name);
    server
        .audit
        .record(&caller, Action::OpenSecret, name.map_or("a secret that is not published", |name| name), "")
        .await;
    Ok(secret)
}

async fn back_up(server: Arc<Server>, (): (), caller: Caller) -> Result<File> {
    server.audit.record(&caller, Action::Backup, "the fleet", "").await;
    to_the_end(async move { server.backups.make().await }).await
}
