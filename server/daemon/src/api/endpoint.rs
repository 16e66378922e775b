//! What the declaration of a route is made of.

use std::marker::PhantomData;

pub use axum::Json;
pub use axum::body::Body;
pub use axum::extract::{Path, Query};
use axum::http::Method;

use super::Role;

/// A route of the API, with the types of what it takes and gives.
///
/// `Input` is `()`, or says where a value travels: in the [`Path`], in the [`Query`], as [`Json`], or as a raw
/// [`Body`]. A pair is a path's parameter and a body. `Answer` is [`Json`], [`Lines`], [`Text`] or [`Download`].
pub struct Endpoint<Input, Answer> {
    pub method: Method,
    /// With at most one parameter, like `{id}`.
    pub path: &'static str,
    /// `None` lets anyone in.
    pub least_role: Option<Role>,
    pub summary: &'static str,
    types: PhantomData<fn(Input) -> Answer>,
}

/// One JSON document a line, each sent as soon as it is known.
pub struct Lines<T>(PhantomData<T>);

/// Plain text.
pub struct Text;

/// A file's bytes.
pub struct Download;

pub(super) const fn route<Input, Answer>(
    method: Method,
    path: &'static str,
    least_role: Option<Role>,
    summary: &'static str,
) -> Endpoint<Input, Answer> {
    Endpoint { method, path, least_role, summary, types: PhantomData }
}
