//! The OpenAPI document. Each handler's parameters and return type describe themselves, so it cannot go stale.

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use fleetd_shared::JsonMap;
use fleetd_shared::text::json_name;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use super::route::{Download, Lines, Manual, Prepared, Text};
use super::{Access, Route};
use crate::api::Failure;

pub(super) struct Operation<'a> {
    schemas: &'a mut SchemaGenerator,
    path: &'a str,
    parameters: Vec<Value>,
    request: Option<Value>,
    response: Value,
}

impl Operation<'_> {
    fn content<T: JsonSchema>(&mut self, media_type: &str) -> Value {
        json!({media_type: {"schema": self.schemas.subschema_for::<T>()}})
    }
}

pub(super) fn document(routes: impl Iterator<Item = Route>) -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let (mut schemas, mut paths) = (settings.into_generator(), json!({}));
    for Route { method, path, access, manual, .. } in routes {
        let Some(Manual { summary, describe }) = manual else { continue };
        let mut operation =
            Operation { schemas: &mut schemas, path, parameters: Vec::new(), request: None, response: json!({}) };
        describe(&mut operation);
        let (role, security) = match access {
            Access::Token(role) | Access::Session(role) => (json_name(role), json!([{"token": []}])),
            Access::Discovery | Access::Consul => ("discovery".into(), json!([{"token": []}, {}])),
            Access::Anyone | Access::Browser => ("anyone".into(), json!([])),
        };
        let failure = match access {
            Access::Consul => operation.content::<String>("text/plain"),
            _ => operation.content::<Failure>("application/json"),
        };
        let (method, words) = (method.as_str().to_lowercase(), path.split(|c: char| !c.is_ascii_alphanumeric()));
        let mut entry = json!({
            "operationId": words.filter(|word| !word.is_empty()).fold(method.clone(), |id, word| format!("{id}_{word}")),
            "summary": summary,
            "x-role": role,
            "security": security,
            "parameters": operation.parameters,
            "responses": {
                "200": {"description": "Success", "content": operation.response},
                "default": {"description": "Why it was not done", "content": failure},
            },
        });
        if let Some(content) = operation.request {
            entry["requestBody"] = json!({"required": true, "content": content});
        }
        paths[path][method] = entry;
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "fleetd", "version": fleetd_shared::VERSION, "description": "`x-role` is the least role that may use a route."},
        "paths": paths,
        "components": {
            "schemas": schemas.take_definitions(true),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    })
}

/// A handler's parameter.
trait Input {
    fn describe(_: &mut Operation<'_>) {}
}

impl<T> Input for State<T> {}
impl<T> Input for Extension<T> {}

impl<T: JsonSchema> Input for Json<T> {
    fn describe(operation: &mut Operation<'_>) {
        operation.request = Some(operation.content::<T>("application/json"));
    }
}

impl Input for Body {
    fn describe(operation: &mut Operation<'_>) {
        operation.request = Some(json!({"application/octet-stream": {}}));
    }
}

impl<T: JsonSchema> Input for Path<T> {
    fn describe(operation: &mut Operation<'_>) {
        if let Some(name) = operation.path.split(['{', '}']).nth(1) {
            let schema = operation.schemas.subschema_for::<T>();
            operation.parameters.push(json!({"name": name, "in": "path", "required": true, "schema": schema}));
        }
    }
}

impl<T: Input> Input for Option<T> {
    fn describe(operation: &mut Operation<'_>) {
        T::describe(operation);
    }
}

impl<T: JsonSchema> Input for Query<T> {
    fn describe(operation: &mut Operation<'_>) {
        let fields: JsonMap =
            T::json_schema(operation.schemas).get("properties").and_then(Value::as_object).cloned().unwrap_or_default();
        operation
            .parameters
            .extend(fields.iter().map(|(name, schema)| json!({"name": name, "in": "query", "schema": schema})));
    }
}

/// What a handler returns.
trait Output {
    fn content(operation: &mut Operation<'_>) -> Value;
}

impl<T: JsonSchema> Output for Json<T> {
    fn content(operation: &mut Operation<'_>) -> Value {
        operation.content::<T>("application/json")
    }
}

impl<T: JsonSchema> Output for Prepared<T> {
    fn content(operation: &mut Operation<'_>) -> Value {
        Json::<T>::content(operation)
    }
}

impl<T: JsonSchema> Output for Lines<T> {
    fn content(operation: &mut Operation<'_>) -> Value {
        operation.content::<T>("application/x-ndjson")
    }
}

impl Output for Text {
    fn content(operation: &mut Operation<'_>) -> Value {
        operation.content::<String>("text/plain")
    }
}

impl Output for Download {
    fn content(_: &mut Operation<'_>) -> Value {
        json!({"application/octet-stream": {}})
    }
}

impl<T: Output, E> Output for Result<T, E> {
    fn content(operation: &mut Operation<'_>) -> Value {
        T::content(operation)
    }
}

impl<Headers, T: Output> Output for (Headers, T) {
    fn content(operation: &mut Operation<'_>) -> Value {
        T::content(operation)
    }
}

/// `T` is what axum knows a handler's parameters by.
pub(super) trait Described<T> {
    fn describe(operation: &mut Operation<'_>);
}

macro_rules! described {
    ($(($($input:ident)*))*) => {$(
        impl<F: FnOnce($($input),*) -> R, R: Future<Output: Output>, M, $($input: Input),*> Described<(M, $($input),*)> for F {
            fn describe(operation: &mut Operation<'_>) {
                $($input::describe(operation);)*
                operation.response = <R::Output as Output>::content(operation);
            }
        }
    )*};
}

described!(() (A) (A B) (A B C) (A B C D));
