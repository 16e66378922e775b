//! The handlers of the routes by which `fleetd login` signs a person in, and an admin ends sign-ins.

use axum::extract::DefaultBodyLimit;
use fleetd_shared::secret::Secret;

use super::route::bind;
use super::{Access, Channel, Route};
use crate::api::{Caller, SignInPlace, is_sign_in, routes};
use crate::error::Result;
use crate::http::server::{Server, to_the_end};

const STRANGERS_REQUEST: usize = 16 << 10;

pub(super) fn routes() -> Vec<Route> {
    vec![
        for_strangers(bind(routes::OIDC_PROVIDER, async |server, (), _: Channel| {
            Ok(server.people.provider().ok().map(|provider| provider.info()))
        })),
        for_strangers(bind(routes::SIGN_IN, |server, request, channel: Channel| {
            to_the_end(async move { server.people.exchange(request, via(&channel)).await })
        })),
        for_strangers(bind(routes::SIGN_OUT, |server, secret: Secret, channel: Channel| {
            to_the_end(async move { server.people.sign_out(&secret.digest(), SignInPlace::Cli, via(&channel)).await })
        })),
        bind(routes::SIGN_INS, async |server, (), _: Caller| Ok(server.people.list())),
        bind(routes::END_SIGN_INS, |server, which: String, caller: Caller| {
            to_the_end(async move { server.people.end(&which, &caller).await })
        }),
    ]
}

fn for_strangers(route: Route) -> Route {
    let handler = route.handler.layer(DefaultBodyLimit::max(STRANGERS_REQUEST));
    Route { access: Access::AnyoneOverHttps, handler, ..route }
}

fn via(channel: &Channel) -> String {
    channel.peer().map(|peer| format!("https {}", peer.address)).unwrap_or_default()
}

/// Whoever has this token, or this secret from `fleetd login`.
pub(super) fn bearer(server: &Server, secret: &Secret, via: String) -> Result<Caller> {
    if is_sign_in(secret) {
        return server.people.holder(secret, SignInPlace::Cli, via);
    }
    server.tokens.holder(secret.digest(), via).ok_or_else(|| server.tokens.refusal(secret.digest()))
}
