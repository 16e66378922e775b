//! Salt's filters for lists and dicts.

use fleetd_shared::limits;
use indexmap::IndexSet;
use minijinja::Value;
use minijinja::value::ValueKind;

use super::{Filters, predicates};
use crate::jinja::Outcome;
use crate::jinja::arguments::{Argument, bind, bind_after_values};
use crate::jinja::errors::fail;
use crate::jinja::functions::lookup::traverse;
use crate::jinja::python::convert::{Member, to_data, to_value};
use crate::jinja::python::objects::{self, Dict, List, as_dict, items, pairs, too_large, tuple};

pub(super) const FILTERS: Filters = &[
    ("append_dict_key_value", |arguments| grow(arguments, |value| Ok(vec![value.clone()]))),
    ("batch", batch),
    ("combinations", |arguments| arrange(arguments, |earlier, next| earlier.last().is_none_or(|last| *last < next))),
    ("combinations_with_replacement", |arguments| {
        arrange(arguments, |earlier, next| earlier.last().is_none_or(|last| *last <= next))
    }),
    ("compare_dicts", compare_dicts),
    ("compare_lists", compare_lists),
    ("compress", compress),
    ("difference", |arguments| combine(arguments, |in_first, in_second| in_first && !in_second)),
    ("exactly_n_true", exactly_true),
    ("exactly_one_true", exactly_true),
    ("extend_dict_key_value", |arguments| grow(arguments, items)),
    ("flatten", flatten),
    ("from_entries", from_entries),
    ("intersect", |arguments| combine(arguments, |in_first, in_second| in_first && in_second)),
    ("is_iter", |arguments| {
        of_one(arguments, |value| (predicates::is_iterable(value) && value.as_str().is_none()).into())
    }),
    ("is_list", |arguments| of_one(arguments, |value| objects::is_list(value).into())),
    ("json_query", json_query),
    ("permutations", |arguments| arrange(arguments, |earlier, next| !earlier.contains(&next))),
    ("product", product),
    ("sequence", |arguments| of_one(arguments, as_collection)),
    ("set_dict_key_value", |arguments| at_key(arguments, |_, value| Ok(value.clone()))),
    ("slice", columns),
    ("symmetric_difference", |arguments| combine(arguments, |in_first, in_second| in_first != in_second)),
    ("to_entries", to_entries),
    ("traverse", look_up),
    ("union", |arguments| combine(arguments, |_, _| true)),
    ("unique", |arguments| bind(arguments, ["values"]).and_then(|[values]| Ok(distinct(values.items()?)))),
    ("update_dict_key_value", update_at_key),
    ("zip", |arguments| zip(arguments, |lengths| lengths.iter().min())),
    ("zip_longest", |arguments| zip(arguments, |lengths| lengths.iter().max())),
];

fn of_one(arguments: &[Value], filter: fn(&Value) -> Value) -> Outcome {
    bind(arguments, ["value"]).map(|[value]| filter(&value.or(())))
}

fn as_collection(value: &Value) -> Value {
    if matches!(value.kind(), ValueKind::Seq | ValueKind::Map) { value.clone() } else { List::value([value.clone()]) }
}

pub(super) fn concatenate(lists: &[Value]) -> Outcome<Vec<Value>> {
    lists.iter().try_fold(Vec::new(), |mut all, list| {
        all.extend(items(list)?);
        if all.len() > limits::VALUES { Err(too_large()) } else { Ok(all) }
    })
}

fn members(items: &[Value]) -> IndexSet<Member<'_>> {
    items.iter().map(Member).collect()
}

/// In the order of first appearance.
fn distinct(items: impl IntoIterator<Item = Value>) -> Value {
    let items: Vec<Value> = items.into_iter().collect();
    List::value(members(&items).into_iter().map(|Member(item)| item.clone()))
}

fn combine(arguments: &[Value], keep: fn(bool, bool) -> bool) -> Outcome {
    let [first, second] = bind(arguments, ["lst1", "lst2"])?;
    let (first, second) = (first.items()?, second.items()?);
    let [in_first, in_second] = [members(&first), members(&second)];
    let is_kept = |item: &&Value| keep(in_first.contains(&Member(item)), in_second.contains(&Member(item)));
    Ok(distinct(first.iter().chain(&second).filter(is_kept).cloned()))
}

fn compare_lists(arguments: &[Value]) -> Outcome {
    let [old, new] = bind(arguments, ["old", "new"])?;
    let (old, new) = (old.items()?, new.items()?);
    let only_in = |name: &str, list: &[Value], other: &[Value]| {
        let other = members(other);
        let only = List::value(list.iter().filter(|item| !other.contains(&Member(item))).cloned());
        only.is_true().then(|| (name.into(), only))
    };
    Ok(Dict::value(only_in("new", &new, &old).into_iter().chain(only_in("old", &old, &new))))
}

fn compare_dicts(arguments: &[Value]) -> Outcome {
    let [old, new] = bind(arguments, ["old", "new"])?;
    let keys: IndexSet<Value> = old.items()?.into_iter().chain(new.items()?).collect();
    let (old, new) = (as_dict(old.required()?)?, as_dict(new.required()?)?);
    let difference = |key: Value| {
        let sides = match (old.get(&key), new.get(&key)) {
            (old, new) if old == new => return None,
            (Some(old), None) => [("new", "".into()), ("old", old)],
            (old, new) => [("old", old.unwrap_or_else(|| "".into())), ("new", new.into())],
        };
        Some((key, Dict::value(sides.map(|(side, value)| (side.into(), value)))))
    };
    Ok(Dict::value(keys.into_iter().filter_map(difference)))
}

fn exactly_true(arguments: &[Value]) -> Outcome {
    let [values, amount] = bind(arguments, ["iterable", "amount"])?;
    Ok((values.items()?.iter().filter(|value| value.is_true()).count() as i64 == amount.int_or(1)?).into())
}

fn flatten(arguments: &[Value]) -> Outcome {
    fn spread(list: &Value, levels: i64, keeps_nulls: bool, out: &mut Vec<Value>) -> Outcome<()> {
        for item in items(list)? {
            if levels > 0 && matches!(item.kind(), ValueKind::Seq | ValueKind::Map) {
                spread(&item, levels - 1, keeps_nulls, out)?;
            } else if keeps_nulls || !(item.is_none() || matches!(item.as_str(), Some("None" | "null"))) {
                out.push(item);
            }
        }
        if out.len() > limits::VALUES { Err(too_large()) } else { Ok(()) }
    }
    let [list, levels, keeps_nulls] = bind(arguments, ["data", "levels", "preserve_nulls"])?;
    let mut flat = Vec::new();
    spread(list.required()?, levels.int_or(i64::MAX)?, keeps_nulls.flag(false), &mut flat)?;
    Ok(List::value(flat))
}

fn to_entries(arguments: &[Value]) -> Outcome {
    let [data] = bind(arguments, ["data"])?;
    let entries = match data.required()?.kind() {
        ValueKind::Map => pairs(data.required()?)?,
        _ => (0..).map(Value::from).zip(data.items()?).collect(),
    };
    Ok(List::value(entries.into_iter().map(|(key, value)| Dict::value([("key".into(), key), ("value".into(), value)]))))
}

fn from_entries(arguments: &[Value]) -> Outcome {
    let [entries] = bind(arguments, ["entries"])?;
    let dict = Dict::value([]);
    for entry in entries.items()? {
        let fields = pairs(&entry)?;
        let field = |name: &str| {
            fields.iter().find(|(key, _)| key.to_string().eq_ignore_ascii_case(name)).map(|(_, value)| value.clone())
        };
        if let Some(key) = field("key").into_iter().chain(field("name")).find(Value::is_true) {
            as_dict(&dict)?.insert(key, &field("value").into())?;
        }
    }
    Ok(dict)
}

fn look_up(arguments: &[Value]) -> Outcome {
    let [data, key, default, delimiter] = bind(arguments, ["data", "key", "default", "delimiter"])?;
    Ok(traverse(data.required()?, key.required()?, delimiter.text_or(":")?).unwrap_or_else(|| default.or(())))
}

fn json_query(arguments: &[Value]) -> Outcome {
    /// Its parser recurses without a bound of its own.
    const LONGEST: usize = 2000;
    let [data, query] = bind(arguments, ["data", "expr"])?;
    if query.text()?.len() > LONGEST {
        return Err(fail(format!("the query is past the limit of {LONGEST} characters")));
    }
    let data = to_data(data.required()?)?.to_json();
    let found = jmespath::compile(query.text()?).and_then(|query| query.search(data));
    let found = found.map_err(|error| fail(format!("invalid JMESPath: {}", error.reason)))?;
    Ok(to_value(&(&serde_json::to_value(&*found).unwrap_or_default()).into()))
}

/// Changes the value under a path like `a:b`, making the dicts that lead there, and returns the whole.
fn at_key(arguments: &[Value], change: impl Fn(Option<Value>, &Value) -> Outcome) -> Outcome {
    let [whole, path, value, delimiter, _] =
        bind(arguments, ["in_dict", "keys", "value", "delimiter", "ordered_dict"])?;
    let mut keys: Vec<Value> = path.text()?.split(delimiter.text_or(":")?).map(Value::from).collect();
    let last = keys.pop().unwrap_or_default();
    let mut dict = whole.required()?.clone();
    for key in keys {
        let below = as_dict(&dict)?.get(&key).filter(|below| as_dict(below).is_ok()).unwrap_or_else(|| Dict::value([]));
        as_dict(&dict)?.insert(key, &below)?;
        dict = below;
    }
    let present = as_dict(&dict)?.get(&last).filter(|present| !present.is_none());
    as_dict(&dict)?.insert(last, &change(present, value.required()?)?)?;
    whole.required().cloned()
}

fn update_at_key(arguments: &[Value]) -> Outcome {
    at_key(arguments, |present, more| {
        let dict = present.unwrap_or_else(|| Dict::value([]));
        objects::update(&dict, more).map(|()| dict)
    })
}

fn grow(arguments: &[Value], additions: fn(&Value) -> Outcome<Vec<Value>>) -> Outcome {
    at_key(arguments, |present, more| {
        let value = present.unwrap_or_else(|| List::value([]));
        let list = value.downcast_object_ref::<List>().ok_or_else(|| fail("the value under that key is not a list"))?;
        let admitted: Vec<Value> = additions(more)?.iter().map(|item| list.admit(item)).collect::<Outcome<_>>()?;
        list.items().extend(admitted);
        Ok(value)
    })
}

fn count(argument: &Argument) -> Outcome<usize> {
    let count = usize::try_from(argument.int_or(1)?).ok().filter(|count| (1..=limits::VALUES).contains(count));
    count.ok_or_else(|| fail(format!("the count must be from 1 to the limit of {}", limits::VALUES)))
}

fn filled(items: &[Value], length: usize, filler: &Argument) -> Value {
    List::value(items.iter().chain(filler.some().into_iter().cycle()).take(length).cloned())
}

fn batch(arguments: &[Value]) -> Outcome {
    let [values, length, filler] = bind(arguments, ["value", "linecount", "fill_with"])?;
    let length = count(&length)?;
    Ok(List::value(values.items()?.chunks(length).map(|row| filled(row, length, &filler))))
}

fn columns(arguments: &[Value]) -> Outcome {
    let [values, columns, filler] = bind(arguments, ["value", "slices", "fill_with"])?;
    let (values, columns) = (values.items()?, count(&columns)?);
    let (short, longer) = (values.len() / columns, values.len() % columns);
    let start = |column: usize| column * short + column.min(longer);
    Ok(List::value((0..columns).map(|column| filled(&values[start(column)..start(column + 1)], short + 1, &filler))))
}

fn zip(arguments: &[Value], length: fn(&[usize]) -> Option<&usize>) -> Outcome {
    let (lists, [filler]) = bind_after_values(arguments, ["fillvalue"])?;
    let lists: Vec<Vec<Value>> = lists.iter().map(items).collect::<Outcome<_>>()?;
    let length = length(&lists.iter().map(Vec::len).collect::<Vec<_>>()).copied().unwrap_or(0);
    if length.saturating_mul(lists.len()) > limits::VALUES {
        return Err(too_large());
    }
    let row =
        |index: usize| lists.iter().map(|list| list.get(index).cloned().unwrap_or_else(|| filler.or(()))).collect();
    Ok(List::value((0..length).map(row).map(tuple)))
}

fn compress(arguments: &[Value]) -> Outcome {
    let [values, selectors] = bind(arguments, ["data", "selectors"])?;
    let selected = values.items()?.into_iter().zip(selectors.items()?).filter(|(_, selector)| selector.is_true());
    Ok(List::value(selected.map(|(value, _)| value)))
}

fn product(arguments: &[Value]) -> Outcome {
    let (lists, [repeat]) = bind_after_values(arguments, ["repeat"])?;
    let lists: Vec<Vec<Value>> = lists.iter().map(items).collect::<Outcome<_>>()?;
    let places = lists.len().saturating_mul(repeat.int_or(1)?.max(0) as usize);
    choose(lists.iter().cycle().take(places), |_, _| true)
}

fn arrange(arguments: &[Value], may_follow: fn(&[usize], usize) -> bool) -> Outcome {
    let [values, places] = bind(arguments, ["iterable", "r"])?;
    let values = values.items()?;
    choose(std::iter::repeat_n(&values, places.int_or(values.len() as i64)?.max(0) as usize), may_follow)
}

/// Every way to take one item from each list, by position.
fn choose<'a>(lists: impl Iterator<Item = &'a Vec<Value>>, may_follow: fn(&[usize], usize) -> bool) -> Outcome {
    let lists: Vec<_> = lists.take(limits::DEPTH + 1).collect();
    let mut rows: Vec<Vec<usize>> = vec![Vec::new()];
    for (place, list) in lists.iter().enumerate() {
        if place == limits::DEPTH || rows.len().saturating_mul(list.len() * (place + 1)) > limits::VALUES {
            return Err(too_large());
        }
        let longer = |row: &Vec<usize>| -> Vec<Vec<usize>> {
            (0..list.len()).filter(|next| may_follow(row, *next)).map(|next| [row, &[next][..]].concat()).collect()
        };
        rows = rows.iter().flat_map(longer).collect();
    }
    Ok(List::value(rows.iter().map(|row| tuple(row.iter().zip(&lists).map(|(at, list)| list[*at].clone()).collect()))))
}
