//! The OpenAPI document. It is made from the routes' declarations, so it cannot go stale.

use aide::openapi::ReferenceOr::Item;
use aide::openapi::{
    Components, Content, Info, MediaType, OpenApi, Operation, Parameter, ParameterData, ParameterSchemaOrContent,
    PathItem, Paths, RequestBody, Response, Responses, SchemaObject, SecurityScheme, StatusCode,
};
use axum::http::Method;
use fleetd_shared::text::json_name;
use indexmap::IndexMap;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::Value;

use super::{Access, Route};
use crate::api::Failure;
use crate::api::endpoint::{Body, Download, Json, Lines, Path, Query, Text};

/// What the document says about a route.
pub(super) struct Manual {
    summary: &'static str,
    input: fn(&str, &mut Operation, &mut SchemaGenerator),
    answer: fn(&mut SchemaGenerator) -> Content,
}

impl Manual {
    pub fn of<I: DescribeInput, A: DescribeAnswer>(summary: &'static str) -> Self {
        Self { summary, input: I::describe, answer: A::content }
    }
}

pub(super) fn document(routes: impl Iterator<Item = Route>) -> OpenApi {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut schemas = settings.into_generator();
    let mut paths: IndexMap<String, PathItem> = IndexMap::new();
    for route in routes {
        let Some(manual) = &route.manual else { continue };
        let item = paths.entry(route.path.into()).or_default();
        let slot = match route.method {
            Method::GET => &mut item.get,
            Method::POST => &mut item.post,
            Method::PUT => &mut item.put,
            Method::DELETE => &mut item.delete,
            _ => unreachable!("the API has no other methods"),
        };
        *slot = Some(operation(&route, manual, &mut schemas));
    }
    let paths = paths.into_iter().map(|(path, item)| (path, Item(item))).collect();
    let bearer =
        SecurityScheme::Http { scheme: "bearer".into(), bearer_format: None, description: None, extensions: [].into() };
    OpenApi {
        info: Info {
            title: "fleetd".into(),
            version: fleetd_shared::VERSION.into(),
            description: Some("`x-role` is the least role that may use a route.".into()),
            ..Info::default()
        },
        paths: Some(Paths { paths, ..Paths::default() }),
        components: Some(Components {
            schemas: schemas.take_definitions(true).into_iter().map(|(name, it)| (name, schema(it))).collect(),
            security_schemes: [("token".into(), Item(bearer))].into(),
            ..Components::default()
        }),
        ..OpenApi::default()
    }
}

fn operation(route: &Route, manual: &Manual, schemas: &mut SchemaGenerator) -> Operation {
    let token = IndexMap::from([("token".into(), Vec::new())]);
    let (role, security) = match route.access {
        Access::Token(role) | Access::Session(role) => (json_name(role), vec![token]),
        Access::Discovery | Access::Consul => ("discovery".into(), vec![token, IndexMap::new()]),
        Access::Anyone | Access::AnyoneOverHttps | Access::Browser => ("anyone".into(), Vec::new()),
    };
    let failure = match route.access {
        Access::Consul => Text::content(schemas),
        _ => Json::<Failure>::content(schemas),
    };
    let response = |text: &str, content| Item(Response { description: text.into(), content, ..Response::default() });
    let words: Vec<&str> = route.path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty()).collect();
    let mut operation = Operation {
        operation_id: Some(format!("{}_{}", route.method.as_str().to_lowercase(), words.join("_"))),
        summary: Some(manual.summary.into()),
        extensions: [("x-role".into(), role.into())].into(),
        security,
        responses: Some(Responses {
            responses: [(StatusCode::Code(200), response("Success", (manual.answer)(schemas)))].into(),
            default: Some(response("Why it was not done", failure)),
            ..Responses::default()
        }),
        ..Operation::default()
    };
    (manual.input)(route.path, &mut operation, schemas);
    operation
}

fn schema(json: Value) -> SchemaObject {
    SchemaObject { json_schema: Schema::try_from(json).unwrap_or_default(), external_docs: None, example: None }
}

fn content<T: JsonSchema>(media_type: &str, schemas: &mut SchemaGenerator) -> Content {
    let schema = Some(schema(schemas.subschema_for::<T>().into()));
    [(media_type.into(), MediaType { schema, ..MediaType::default() })].into()
}

fn parameter(name: &str, json: Value, required: bool) -> ParameterData {
    ParameterData {
        name: name.into(),
        required,
        format: ParameterSchemaOrContent::Schema(schema(json)),
        description: None,
        deprecated: None,
        example: None,
        examples: [].into(),
        explode: None,
        extensions: [].into(),
    }
}

fn set_body(operation: &mut Operation, content: Content) {
    operation.request_body = Some(Item(RequestBody { content, required: true, ..RequestBody::default() }));
}

/// Adds a route's input to its operation.
pub(super) trait DescribeInput {
    fn describe(_path: &str, _: &mut Operation, _: &mut SchemaGenerator) {}
}

impl DescribeInput for () {}

impl<T: JsonSchema> DescribeInput for Path<T> {
    fn describe(path: &str, operation: &mut Operation, schemas: &mut SchemaGenerator) {
        let Some(name) = path.split(['{', '}']).nth(1) else { return };
        let parameter_data = parameter(name, schemas.subschema_for::<T>().into(), true);
        operation.parameters.push(Item(Parameter::Path { parameter_data, style: Default::default() }));
    }
}

impl<T: JsonSchema> DescribeInput for Query<T> {
    fn describe(_: &str, operation: &mut Operation, schemas: &mut SchemaGenerator) {
        let Some(Value::Object(fields)) = T::json_schema(schemas).remove("properties") else { return };
        for (name, field) in fields {
            operation.parameters.push(Item(Parameter::Query {
                parameter_data: parameter(&name, field, false),
                allow_reserved: false,
                style: Default::default(),
                allow_empty_value: None,
            }));
        }
    }
}

impl<T: JsonSchema> DescribeInput for Json<T> {
    fn describe(_: &str, operation: &mut Operation, schemas: &mut SchemaGenerator) {
        set_body(operation, Self::content(schemas));
    }
}

impl DescribeInput for Body {
    fn describe(_: &str, operation: &mut Operation, schemas: &mut SchemaGenerator) {
        set_body(operation, Download::content(schemas));
    }
}

impl<A: DescribeInput, B: DescribeInput> DescribeInput for (A, B) {
    fn describe(path: &str, operation: &mut Operation, schemas: &mut SchemaGenerator) {
        A::describe(path, operation, schemas);
        B::describe(path, operation, schemas);
    }
}

/// The media type and the schema of a route's answer.
pub(super) trait DescribeAnswer {
    fn content(schemas: &mut SchemaGenerator) -> Content;
}

impl<T: JsonSchema> DescribeAnswer for Json<T> {
    fn content(schemas: &mut SchemaGenerator) -> Content {
        content::<T>("application/json", schemas)
    }
}

impl<T: JsonSchema> DescribeAnswer for Lines<T> {
    fn content(schemas: &mut SchemaGenerator) -> Content {
        content::<T>("application/x-ndjson", schemas)
    }
}

impl DescribeAnswer for Text {
    fn content(schemas: &mut SchemaGenerator) -> Content {
        content::<String>("text/plain", schemas)
    }
}

impl DescribeAnswer for Download {
    fn content(_: &mut SchemaGenerator) -> Content {
        [("application/octet-stream".into(), MediaType::default())].into()
    }
}
