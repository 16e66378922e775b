//! A container's `id_map`, like `{uid: {1000: 1000}, gid: {40-44: 40}}`.

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::limits;
use fleetd_shared::yaml::Node;

use super::schema::{ID_MAP, key_names};
use super::whole_number;
use crate::vm::{IdMap, IdRange};

pub(super) fn read(node: &Node) -> Result<IdMap, Diagnostic> {
    let fields = node.fields(&key_names(ID_MAP))?;
    Ok(IdMap { uid: ranges(fields.entries("uid")?)?, gid: ranges(fields.entries("gid")?)? })
}

fn ranges(entries: &[(Node, Node)]) -> Result<Vec<IdRange>, Diagnostic> {
    if let Some((surplus, _)) = entries.get(limits::ID_RANGES) {
        let cause = format!("this is past the limit of {} entries", limits::ID_RANGES);
        return Err(surplus.error(cause).hint("join neighbours into a range, like 1000-1009"));
    }
    let mut ranges: Vec<IdRange> = Vec::new();
    for (key, value) in entries {
        let (inside, count) = key.read(ids_inside)?;
        let on_node = value.read(|text| first_on_node(text, count))?;
        let overlaps = |one: u32, other: u32, others: u32| one < other + others && other < one + count;
        if ranges.iter().any(|it| overlaps(inside, it.inside, it.count)) {
            return Err(key.error("an earlier entry has this id too").hint("map each id once"));
        }
        let is_taken = ranges.iter().any(|it| overlaps(on_node, it.on_node, it.count));
        if is_taken || overlaps(on_node, IdMap::SHIFT, IdMap::IDS) {
            let (first, last) = (IdMap::SHIFT, IdMap::SHIFT + IdMap::IDS - 1);
            let hint = format!("use each of the node's ids once, and none from {first} to {last}");
            return Err(value.error("another id of the container is this one on the node").hint(hint));
        }
        ranges.push(IdRange { inside, on_node, count });
    }
    ranges.sort();
    Ok(ranges)
}

/// The first, and how many.
fn ids_inside(text: &str) -> Result<(u32, u32), Problem> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let first = whole_number(first.trim(), 0, IdMap::IDS - 1)?;
    if first == 0 {
        return Err(Problem::new("the container's root cannot be mapped, since it owns the template's files")
            .next("map the user that needs the node's files"));
    }
    Ok((first, whole_number(last.trim(), first, IdMap::IDS - 1)? - first + 1))
}

fn first_on_node(text: &str, count: u32) -> Result<u32, Problem> {
    match whole_number(text, 0, u32::MAX - 1 - count)? {
        0 => Err(Problem::new("this would make the container root on its node").next("map to another id")),
        first => Ok(first),
    }
}
