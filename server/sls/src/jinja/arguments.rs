//! Binds a call's arguments to named parameters, as Python does.

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::text::did_you_mean;
use minijinja::Value;

use super::Outcome;
use super::errors::{defined, fail};
use super::python::objects::{items, kind_of, pairs};
use super::python::print;

type Keywords = Vec<(Value, Value)>;

/// Splits off the keyword arguments, which minijinja passes as a last value.
pub(super) fn split(arguments: &[Value]) -> Outcome<(&[Value], Keywords)> {
    match arguments {
        [positional @ .., keywords] if keywords.is_kwargs() => Ok((positional, pairs(keywords)?)),
        _ => Ok((arguments, Vec::new())),
    }
}

/// An argument, which may not have been given.
#[derive(Clone)]
pub(super) struct Argument {
    name: &'static str,
    value: Option<Value>,
}

pub(super) fn bind<const N: usize>(arguments: &[Value], names: [&'static str; N]) -> Outcome<[Argument; N]> {
    let (positional, keywords) = split(arguments)?;
    if positional.len() > N {
        return Err(fail(format!("this takes at most {N} arguments, not {}", positional.len())));
    }
    let mut bound: [Argument; N] =
        std::array::from_fn(|i| Argument { name: names[i], value: positional.get(i).cloned() });
    for (key, value) in keywords {
        let key = key.to_string();
        let argument = bound.iter_mut().find(|argument| argument.name == key);
        let argument = argument.ok_or_else(|| {
            fail(Problem::new(format!("there is no argument `{key}`")).next(did_you_mean(&key, names)))
        })?;
        if argument.value.replace(value).is_some() {
            return Err(fail(format!("`{key}` is given twice")));
        }
    }
    Ok(bound)
}

/// For a function like Python's `f(*values, a=…, b=…)`.
pub(super) fn bind_after_values<'a, const N: usize>(
    arguments: &'a [Value],
    names: [&'static str; N],
) -> Outcome<(&'a [Value], [Argument; N])> {
    let (values, _) = split(arguments)?;
    Ok((values, bind(&arguments[values.len()..], names)?))
}

impl Argument {
    pub fn or(&self, default: impl Into<Value>) -> Value {
        self.value.clone().unwrap_or_else(|| default.into())
    }

    pub fn given(&self) -> Option<&Value> {
        self.value.as_ref()
    }

    /// `None` counts as not given.
    pub fn some(&self) -> Option<&Value> {
        self.given().filter(|value| !value.is_none())
    }

    pub fn required(&self) -> Outcome<&Value> {
        defined(self.given().ok_or_else(|| fail(format!("the argument `{}` is missing", self.name)))?)
    }

    pub fn text(&self) -> Outcome<&str> {
        let value = self.required()?;
        value.as_str().ok_or_else(|| fail(format!("`{}` must be a string, not {}", self.name, kind_of(value))))
    }

    /// Any value, as Python's `str` writes it.
    pub fn printed(&self) -> Outcome<String> {
        print::text(self.required()?)
    }

    pub fn bytes(&self) -> Outcome<&[u8]> {
        self.required()?.as_bytes().map_or_else(|| self.text().map(str::as_bytes), Ok)
    }

    pub fn items(&self) -> Outcome<Vec<Value>> {
        items(self.required()?)
    }

    /// A list's items. A string counts as a list of one, and `None` as an empty one.
    pub fn one_or_more(&self) -> Outcome<Vec<Value>> {
        match self.some() {
            Some(value) if value.as_str().is_some() => Ok(vec![value.clone()]),
            value => value.map_or(Ok(Vec::new()), items),
        }
    }

    pub fn optional_text(&self) -> Outcome<Option<&str>> {
        self.some().map(|_| self.text()).transpose()
    }

    pub fn text_or<'a>(&'a self, default: &'a str) -> Outcome<&'a str> {
        Ok(self.optional_text()?.unwrap_or(default))
    }

    pub fn flag(&self, default: bool) -> bool {
        self.given().map_or(default, Value::is_true)
    }

    pub fn int_or(&self, default: i64) -> Outcome<i64> {
        let number =
            |value: &Value| value.as_i64().ok_or_else(|| fail(format!("`{}` must be a whole number", self.name)));
        self.some().map_or(Ok(default), number)
    }
}
