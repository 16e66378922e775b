//! A route, and the kinds of answer that the API gives.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::handler::Handler;
use axum::http::{Method, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, on};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio_util::io::ReaderStream;

use super::Access;
use super::openapi::{Described, Operation};
use crate::error::Result;
use crate::server::Server;

pub(crate) type Shared = State<Arc<Server>>;
pub(super) type Answer<T> = Result<Json<T>>;

pub(crate) struct Route {
    pub(super) method: Method,
    pub(super) path: &'static str,
    pub(super) access: Access,
    pub(super) handler: MethodRouter<Arc<Server>>,
    pub(super) manual: Option<Manual>,
}

/// What the OpenAPI document says about a route.
pub(super) struct Manual {
    pub summary: &'static str,
    pub describe: fn(&mut Operation<'_>),
}

/// A route that is no part of the API.
pub(crate) fn page<H: Handler<T, Arc<Server>>, T: 'static>(
    method: Method,
    path: &'static str,
    access: Access,
    handler: H,
) -> Route {
    let filter = MethodFilter::try_from(method.clone()).expect("routes use the standard methods");
    Route { method, path, access, handler: on(filter, handler), manual: None }
}

/// What it takes and gives is read from the handler's signature.
pub(super) fn api<H, T: 'static>(
    method: Method,
    path: &'static str,
    access: Access,
    handler: H,
    summary: &'static str,
) -> Route
where
    H: Handler<T, Arc<Server>> + Described<T>,
{
    Route { manual: Some(Manual { summary, describe: H::describe }), ..page(method, path, access, handler) }
}

pub(super) struct Text(pub String);

impl IntoResponse for Text {
    fn into_response(self) -> Response {
        // Prometheus looks for the version, and nothing else minds it.
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], self.0).into_response()
    }
}

/// A `T` that is already JSON.
pub(super) struct Prepared<T>(String, PhantomData<T>);

impl<T> Prepared<T> {
    pub fn new(json: String) -> Self {
        Self(json, PhantomData)
    }
}

impl<T> IntoResponse for Prepared<T> {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "application/json")], self.0).into_response()
    }
}

pub(super) struct Download {
    file: tokio::fs::File,
    size: u64,
}

impl Download {
    pub async fn of(file: tokio::fs::File) -> Result<Self> {
        Ok(Self { size: file.metadata().await?.len(), file })
    }
}

impl IntoResponse for Download {
    fn into_response(self) -> Response {
        let headers = [
            (header::CONTENT_TYPE, "application/octet-stream".into()),
            (header::CONTENT_LENGTH, self.size.to_string()),
        ];
        (headers, Body::from_stream(ReaderStream::with_capacity(self.file, 64 << 10))).into_response()
    }
}

/// One JSON document a line, each sent as soon as it is known.
pub(super) struct Lines<T>(pub mpsc::Receiver<T>);

impl<T: Serialize + Send + 'static> IntoResponse for Lines<T> {
    fn into_response(mut self) -> Response {
        let items = stream::poll_fn(move |context| self.0.poll_recv(context));
        let lines = items.map(|item| Ok::<_, Infallible>(serde_json::to_string(&item).unwrap_or_default() + "\n"));
        ([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
    }
}
