//! The tests of `value is name`.

use std::cmp::Ordering;

use fleetd_shared::diagnostic::Problem;
use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Value, tests as builtin};

use super::text;
use crate::jinja::errors::{defined, fail};
use crate::jinja::python::objects::{self, Dict};
use crate::jinja::python::operators::{self, number};
use crate::jinja::python::{print, strings};
use crate::jinja::{Outcome, functions};

type OfOne = fn(&Value) -> Outcome<bool>;
type OfTwo = fn(&Value, &Value) -> Outcome<bool>;

const OF_ONE: &[(&str, OfOne)] = &[
    ("boolean", |value| Ok(value.kind() == ValueKind::Bool)),
    ("callable", |value| Ok(is_callable(value))),
    ("defined", |value| Ok(!is_undefined(value)?)),
    ("escaped", |value| Ok(value.is_safe())),
    ("even", |value| remainder(value, 2.0).map(|rest| rest == 0.0)),
    ("false", |value| Ok(value.kind() == ValueKind::Bool && !value.is_true())),
    ("filter", |value| Ok(value.as_str().is_some_and(|name| super::names().contains(&name)))),
    ("float", |value| Ok(value.is_number() && !value.is_integer())),
    ("integer", |value| Ok(value.is_integer())),
    ("iterable", |value| Ok(is_iterable(defined(value)?))),
    ("list", |value| Ok(objects::is_list(value))),
    ("lower", |value| Ok(strings::call(&print::text(value)?, "islower", &[])?.is_true())),
    ("mapping", |value| Ok(value.downcast_object_ref::<Dict>().is_some())),
    ("none", |value| Ok(value.is_none())),
    ("number", |value| Ok(number(value).is_some())),
    ("odd", |value| remainder(value, 2.0).map(|rest| rest == 1.0)),
    ("sequence", |value| Ok(matches!(value.kind(), ValueKind::String | ValueKind::Seq | ValueKind::Map))),
    ("string", |value| Ok(value.kind() == ValueKind::String)),
    ("test", |value| Ok(value.as_str().is_some_and(|name| names().contains(&name)))),
    ("true", |value| Ok(value.kind() == ValueKind::Bool && value.is_true())),
    ("undefined", is_undefined),
    ("upper", |value| Ok(strings::call(&print::text(value)?, "isupper", &[])?.is_true())),
];

/// Each under all of its names.
const OF_TWO: &[(&[&str], OfTwo)] = &[
    (&["divisibleby"], |value, by| remainder(value, number(by).unwrap_or(f64::NAN)).map(|rest| rest == 0.0)),
    (&["eq", "equalto", "=="], |left, right| Ok(defined(left)? == defined(right)?)),
    (&["ne", "!="], |left, right| Ok(defined(left)? != defined(right)?)),
    (&["lt", "lessthan", "<"], |left, right| operators::order(left, right).map(Ordering::is_lt)),
    (&["le", "<="], |left, right| operators::order(left, right).map(Ordering::is_le)),
    (&["gt", "greaterthan", ">"], |left, right| operators::order(left, right).map(Ordering::is_gt)),
    (&["ge", ">="], |left, right| operators::order(left, right).map(Ordering::is_ge)),
    (&["sameas"], |left, right| Ok(builtin::is_sameas(left, right))),
];

pub(crate) fn names() -> Vec<&'static str> {
    let of_two = OF_TWO.iter().flat_map(|(names, _)| names.iter().copied());
    OF_ONE.iter().map(|(name, _)| *name).chain(of_two).chain(["in", "match"]).collect()
}

pub(super) fn register(environment: &mut Environment<'static>) {
    for (name, test) in OF_ONE {
        environment.add_test(*name, move |value: Value| test(&value));
    }
    for (name, test) in OF_TWO.iter().flat_map(|(names, test)| names.iter().map(move |name| (name, test))) {
        environment.add_test(*name, move |left: Value, right: Value| test(&left, &right));
    }
    environment.add_test("in", builtin::is_in);
    environment.add_test("match", |arguments: Rest<ValueOrKwargs>| {
        text::groups(&arguments.into_values(), true).map(|found| !found.is_none())
    });
    environment.add_test("__missing", builtin::is_undefined);
}

pub(super) fn is_undefined(value: &Value) -> Outcome<bool> {
    Ok(value.is_undefined() || operators::is_nothing(value) || functions::is_missing(value)?)
}

pub(super) fn is_iterable(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Iterable)
}

/// Macros are the only foreign mappings with a `caller`, and functions the only plain objects.
fn is_callable(value: &Value) -> bool {
    let has_caller = || value.get_attr("caller").is_ok_and(|caller| !caller.is_undefined());
    value.kind() == ValueKind::Plain || (value.downcast_object_ref::<Dict>().is_none() && has_caller())
}

fn remainder(value: &Value, divisor: f64) -> Outcome<f64> {
    let dividend = number(defined(value)?);
    dividend
        .map(|dividend| dividend.rem_euclid(divisor))
        .ok_or_else(|| fail(Problem::new("this test needs a number").next("add `| int`")))
}
