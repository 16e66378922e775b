//! Binds handlers to routes. A handler takes and gives plain values, whose types the route's declaration fixes.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{FromRequest, State};
use axum::handler::Handler;
use axum::http::{Method, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, on};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio_util::io::ReaderStream;

use super::Access;
use super::openapi::{DescribeAnswer, DescribeInput, Manual};
use crate::api::Role;
use crate::api::endpoint::{Body, Download, Endpoint, Json, Lines, Path, Query, Text};
use crate::error::Result;
use crate::http::server::Server;

pub(crate) type Shared = State<Arc<Server>>;

/// A route with its handler.
pub(crate) struct Route {
    pub(super) method: Method,
    pub(super) path: &'static str,
    pub(super) access: Access,
    pub(super) admits_scopes: bool,
    pub(super) handler: MethodRouter<Arc<Server>>,
    pub(super) manual: Option<Manual>,
}

impl Route {
    /// For a handler that keeps to the caller's scope. Any other route refuses a caller who has one.
    pub(crate) fn within_scope(self) -> Self {
        Self { admits_scopes: true, ..self }
    }
}

/// A route that is no part of the API.
pub(crate) fn page<H: Handler<T, Arc<Server>>, T: 'static>(
    method: Method,
    path: &'static str,
    access: Access,
    handler: H,
) -> Route {
    let filter = MethodFilter::try_from(method.clone()).expect("routes use the standard methods");
    Route { method, path, access, admits_scopes: false, handler: on(filter, handler), manual: None }
}

/// The handler gets the server, the route's input, and who is asking. That is the `Caller` on a route for viewers and
/// above, and the `Channel` on one that needs no token.
pub(super) fn bind<I, A, Who, Work, Value, Via: 'static>(
    endpoint: Endpoint<I, A>,
    handler: impl FnOnce(Arc<Server>, I::Value, Who) -> Work + Clone + Send + Sync + 'static,
) -> Route
where
    I: Input + DescribeInput + FromRequest<Arc<Server>, Via> + Send + 'static,
    A: DescribeAnswer,
    Who: Clone + Send + Sync + 'static,
    Work: Future<Output = Result<Value>> + Send + 'static,
    Value: Answers<A>,
{
    let access = match endpoint.least_role {
        None => Access::Anyone,
        Some(Role::Discovery) => Access::Discovery,
        Some(role) => Access::Token(role),
    };
    let serve = move |State(server): Shared, Extension(who): Extension<Who>, input: I| {
        let work = handler(server, input.into_value(), who);
        async move { work.await.map(Value::respond) }
    };
    Route { manual: Some(Manual::of::<I, A>(endpoint.summary)), ..page(endpoint.method, endpoint.path, access, serve) }
}

/// A route's input, and the value that its handler gets.
pub(super) trait Input {
    type Value;

    fn into_value(self) -> Self::Value;
}

impl Input for () {
    type Value = ();

    fn into_value(self) {}
}

impl<T> Input for Path<T> {
    type Value = T;

    fn into_value(self) -> T {
        self.0
    }
}

impl<T> Input for Query<T> {
    type Value = T;

    fn into_value(self) -> T {
        self.0
    }
}

impl<T> Input for Json<T> {
    type Value = T;

    fn into_value(self) -> T {
        self.0
    }
}

impl Input for Body {
    type Value = Self;

    fn into_value(self) -> Self {
        self
    }
}

impl<A: Input, B: Input> Input for (A, B) {
    type Value = (A::Value, B::Value);

    fn into_value(self) -> Self::Value {
        (self.0.into_value(), self.1.into_value())
    }
}

/// A value that a handler may return where the route declares the answer `A`.
pub(super) trait Answers<A> {
    fn respond(self) -> Response;
}

impl<T: Serialize> Answers<Json<T>> for T {
    fn respond(self) -> Response {
        Json(self).into_response()
    }
}

/// A `T` that is already JSON.
pub(super) struct Prepared<T>(String, PhantomData<T>);

impl<T> Prepared<T> {
    pub fn new(json: String) -> Self {
        Self(json, PhantomData)
    }
}

impl<T> Answers<Json<T>> for Prepared<T> {
    fn respond(self) -> Response {
        ([(header::CONTENT_TYPE, "application/json")], self.0).into_response()
    }
}

impl<T: Serialize> Answers<Json<Vec<T>>> for Arc<Vec<Arc<T>>> {
    fn respond(self) -> Response {
        Json(self).into_response()
    }
}

impl Answers<Text> for String {
    fn respond(self) -> Response {
        // Prometheus looks for the version, and nothing else minds it.
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], self).into_response()
    }
}

impl Answers<Download> for std::fs::File {
    fn respond(self) -> Response {
        let size = self.metadata().ok().map(|metadata| [(header::CONTENT_LENGTH, metadata.len())]);
        let pieces = ReaderStream::with_capacity(tokio::fs::File::from_std(self), 64 << 10);
        ([(header::CONTENT_TYPE, "application/octet-stream")], size, Body::from_stream(pieces)).into_response()
    }
}

impl<T: Serialize + Send + 'static> Answers<Lines<T>> for mpsc::Receiver<T> {
    fn respond(mut self) -> Response {
        let items = stream::poll_fn(move |context| self.poll_recv(context));
        let lines = items.map(|item| Ok::<_, Infallible>(serde_json::to_string(&item).unwrap_or_default() + "\n"));
        ([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
    }
}
