//! The routes about the followed branch, and the webhook of its host.

use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode};
use fleetd_shared::limits;
use tokio::time::timeout;

use super::access::only_https;
use super::route::bind;
use super::server::to_the_end;
use super::uploads::Incoming;
use super::{Access, Channel, Route, Shared, page};
use crate::api::{Caller, CommitChoice, routes};
use crate::error::{Error, Result};
use crate::git::Signature;
use crate::viewers::HasContent;

/// For a webhook's whole body.
const WEBHOOK_TIME: Duration = Duration::from_secs(20);

pub(super) fn routes() -> Vec<Route> {
    vec![
        bind(routes::GIT, async |server, (), caller: Caller| Ok(server.follower.status().seen_by(caller.role))),
        bind(routes::FETCH_GIT, async |server, (), _: Caller| server.follower.fetch_now().await),
        bind(routes::APPROVE_COMMIT, |server, request, caller| {
            to_the_end(async move { server.follower.approve(request, &caller).await })
        }),
        bind(routes::ACCEPT_FORCE_PUSH, |server, choice: CommitChoice, caller| {
            to_the_end(async move { server.follower.accept_force_push(&choice.commit, &caller).await })
        }),
        page(Method::POST, "/hooks/git", Access::Anyone, webhook),
    ]
}

async fn webhook(
    State(server): Shared,
    Extension(channel): Extension<Channel>,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, &'static str)> {
    if !matches!(channel, Channel::Https(_)) {
        return Err(only_https(&server));
    }
    let refusal =
        || Error::unauthorized("this is not signed with the webhook's secret", "give the git host the same secret");
    let mut signature = Signature::of(&headers, &server.follower.webhook_secret()?).ok_or_else(refusal)?;
    let read = async {
        let mut body = Incoming::new(body, limits::GIT_WEBHOOK);
        while let Some(piece) = body.next().await? {
            signature.update(&piece);
        }
        Ok::<_, Error>(())
    };
    timeout(WEBHOOK_TIME, read).await.map_err(|_| Error::Invalid("the request took too long".into()))??;
    if !signature.holds() {
        return Err(refusal());
    }
    server.follower.prompt().await?;
    Ok((StatusCode::ACCEPTED, "The branch will be fetched.\n"))
}
