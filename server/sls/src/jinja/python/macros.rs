//! Macros that take any arguments, which minijinja's cannot.

use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr};
use minijinja::{State, Value};

use super::objects::{Dict, items, tuple};
use crate::jinja::{Outcome, arguments};

/// Wraps a macro whose last two parameters are for the positional and the named arguments that no other takes.
pub(super) fn variadic(inner: Value) -> Value {
    Value::from_object(Variadic(inner))
}

#[derive(Debug)]
struct Variadic(Value);

impl Object for Variadic {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, state: &mut State<'_, '_>, arguments: &[Value]) -> Outcome {
        let parameters = items(&self.0.get_attr("arguments")?)?;
        let (declared, collectors) = parameters.split_at(parameters.len().saturating_sub(2));
        let (positional, keywords) = arguments::split(arguments)?;
        let (positional, more) = positional.split_at(positional.len().min(declared.len()));
        let (named, others): (Vec<_>, Vec<_>) =
            keywords.into_iter().partition(|(name, _)| declared.contains(name) || name.as_str() == Some("caller"));
        let collected = collectors.iter().cloned().zip([tuple(more.into()), Dict::value(others)]);
        let named: Kwargs = named.into_iter().chain(collected).map(|(name, value)| (name.to_string(), value)).collect();
        self.0.call(state, &[positional, &[named.into()]].concat())
    }
}
