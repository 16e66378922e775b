//! The order in which a rollout takes its machines. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fleetd_shared::job::Batch;
use fleetd_shared::names::NodeId;

use super::after::Rank;
use crate::api::Sequence;

/// One thing that a plan changes on a machine, such as a state or a field of its VM.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Item {
    /// Like an SLS file. Groups that change the same part go one after the other, since one mistake can break both.
    pub part: String,
    pub name: String,
}

/// What a rollout means for one machine.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Effect {
    /// It is in use, and nothing on it is expected to change.
    Unchanged,
    /// It is made or started, so nobody depends on it yet.
    New,
    Offline,
    Changes(BTreeSet<Item>),
    Restarts,
    Destroyed,
}

#[derive(Debug, Clone)]
pub(crate) struct Candidate {
    pub id: NodeId,
    pub effect: Effect,
    /// As the machine declares it.
    pub batch: Option<Batch>,
    pub rank: Rank,
    /// One with a critical check gets the change early, and is no canary for those that are well.
    pub is_unwell: bool,
}

/// What the machines of one group have in common. Groups start in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GroupKey {
    is_well: bool,
    size: Size,
    items: BTreeSet<Item>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Size {
    /// One machine, then two, then four.
    Doubling,
    Count(usize),
    PercentOfGroup(usize),
}

/// `batch` is the flag, which makes one group of all machines in use.
pub(crate) fn sequence(candidates: &[Candidate], batch: Option<Batch>) -> Sequence {
    let is_active =
        |candidate: &&Candidate| matches!(candidate.effect, Effect::New | Effect::Changes(_) | Effect::Restarts);
    let levels: BTreeSet<usize> = candidates.iter().filter(is_active).map(|candidate| candidate.rank.level).collect();
    let fixed_size = batch.map(|batch| batch.of(candidates.len()));

    let mut sequence = Sequence::default();
    let mut destroyed = Vec::new();
    let mut by_level: BTreeMap<usize, BTreeMap<GroupKey, Vec<&Candidate>>> = BTreeMap::new();
    for candidate in candidates {
        match candidate.effect {
            Effect::Offline => sequence.last.push(candidate.id.clone()),
            Effect::Destroyed => destroyed.push(candidate.id.clone()),
            Effect::Unchanged => sequence.at_once.push(candidate.id.clone()),
            Effect::New if levels.len() < 2 || !candidate.rank.is_ordered => {
                sequence.at_once.push(candidate.id.clone())
            }
            Effect::New | Effect::Changes(_) | Effect::Restarts => {
                let groups = by_level.entry(candidate.rank.level).or_default();
                groups.entry(group_of(candidate, fixed_size)).or_default().push(candidate);
            }
        }
    }
    sequence.batches.extend(by_level.into_values().flat_map(batches_of_level));
    // What cannot be undone waits until all else has gone well.
    sequence.batches.extend(destroyed.chunks(fixed_size.unwrap_or(usize::MAX)).map(Vec::from));
    sequence
}

fn group_of(candidate: &Candidate, fixed_size: Option<usize>) -> GroupKey {
    let part = |part: &str| Item { part: part.into(), name: String::new() };
    let (mut items, usual_size) = match &candidate.effect {
        Effect::New => return GroupKey { is_well: true, size: Size::PercentOfGroup(100), items: BTreeSet::new() },
        _ if let Some(count) = fixed_size => {
            return GroupKey { is_well: true, size: Size::Count(count), items: BTreeSet::new() };
        }
        Effect::Changes(items) => (items.clone(), Size::Doubling),
        _ => ([part("(restart)")].into(), Size::Count(1)),
    };
    let size = match candidate.batch {
        None => usual_size,
        Some(Batch::Count(count)) => Size::Count(count),
        Some(Batch::Percent(percent)) => Size::PercentOfGroup(percent),
    };
    // A declared size holds even between machines that get unrelated changes.
    items.extend(candidate.batch.map(|_| part("(declared batch)")));
    GroupKey { is_well: !candidate.is_unwell, size, items }
}

/// Groups that have no part in common go side by side.
fn batches_of_level(groups: BTreeMap<GroupKey, Vec<&Candidate>>) -> Vec<Vec<NodeId>> {
    let mut batches: Vec<Vec<NodeId>> = Vec::new();
    let mut part_is_free_from: HashMap<String, usize> = HashMap::new();
    for (key, mut machines) in groups {
        machines.sort_by_key(|machine| !machine.is_unwell);
        let ids: Vec<NodeId> = machines.iter().map(|machine| machine.id.clone()).collect();
        let mut position =
            key.items.iter().filter_map(|item| part_is_free_from.get(&item.part)).copied().max().unwrap_or(0);
        for batch in split(&ids, key.size) {
            batches.resize_with(batches.len().max(position + 1), Vec::new);
            batches[position].extend_from_slice(batch);
            position += 1;
        }
        part_is_free_from.extend(key.items.into_iter().map(|item| (item.part, position)));
    }
    batches
}

pub(super) fn doubling(ids: &[NodeId]) -> Vec<&[NodeId]> {
    split(ids, Size::Doubling)
}

fn split(ids: &[NodeId], size: Size) -> Vec<&[NodeId]> {
    let mut batches = Vec::new();
    let mut rest = ids;
    while !rest.is_empty() {
        let count = match size {
            Size::Doubling => 1 << batches.len(),
            Size::Count(count) => count.max(1),
            Size::PercentOfGroup(percent) => Batch::Percent(percent).of(ids.len()),
        };
        let batch;
        (batch, rest) = rest.split_at(count.min(rest.len()));
        batches.push(batch);
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a machine: its name, `=`, and the parts that it changes or another effect. After that, `!` makes it
    /// unwell, `/N` declares a batch, and `^N` gives it a rank.
    fn candidate(word: &str) -> Candidate {
        let (name, rest) = word.split_once('=').unwrap();
        let (rest, level) = rest.split_once('^').map_or((rest, None), |(rest, level)| (rest, level.parse().ok()));
        let (rest, batch) = rest.split_once('/').map_or((rest, None), |(rest, batch)| (rest, batch.parse().ok()));
        let effect = match rest.trim_end_matches('!') {
            "same" => Effect::Unchanged,
            "new" => Effect::New,
            "off" => Effect::Offline,
            "restart" => Effect::Restarts,
            "destroy" => Effect::Destroyed,
            parts => {
                Effect::Changes(parts.split('+').map(|part| Item { part: part.into(), name: part.into() }).collect())
            }
        };
        let rank = Rank { level: level.unwrap_or(0), is_ordered: level.is_some() };
        Candidate { id: name.parse().unwrap(), effect, batch, rank, is_unwell: rest.ends_with('!') }
    }

    #[test]
    fn machines_are_put_in_order() {
        for (machines, flag, expected) in [
            ("a=x b=x c=x d=x e=x f=x g=x h=x", None, "[] a bc defg h []"),
            ("a=same b=new c=off d=x e=destroy f=x", None, "[ab] d f e [c]"),
            ("a=x b=x c=y d=y", None, "[] ac bd []"),
            ("a=x b=x c=x+y d=x+y", None, "[] a b c d []"),
            ("a=x b=x c=x! d=x", None, "[] c a bd []"),
            ("a=restart b=restart c=restart", None, "[] a b c []"),
            ("a=x/2 b=x/2 c=x/2", None, "[] ab c []"),
            ("a=x/1 b=y/1", None, "[] a b []"),
            ("a=x/1 b=y c=restart d=same", Some("2"), "[d] ab c []"),
            ("a=x b=y c=x", Some("100%"), "[] abc []"),
            ("a=x^1 b=x^1 c=y^0 d=y^0", None, "[] c d a b []"),
            ("a=new^1 b=new^1 c=new^0 d=new", None, "[d] c ab []"),
            ("a=new^1 b=same^0", None, "[ab]  []"),
        ] {
            let candidates: Vec<Candidate> = machines.split(' ').map(candidate).collect();
            let Sequence { at_once, batches, last } = sequence(&candidates, flag.map(|flag| flag.parse().unwrap()));
            let names = |ids: &Vec<NodeId>| ids.iter().map(NodeId::as_str).collect::<String>();
            let batches = batches.iter().map(names).collect::<Vec<_>>().join(" ");
            assert_eq!(format!("[{}] {batches} [{}]", names(&at_once), names(&last)), expected, "{machines}");
        }
    }
}
