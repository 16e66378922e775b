//! The mine: what each machine publishes for the others' templates to read.

use std::collections::BTreeMap;
use std::sync::Arc;

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::names::NodeId;
use fleetd_shared::signatures::MINE_GET;
use fleetd_shared::state::{Call, scalar_text};
use fleetd_shared::{JsonMap, limits};
use fleetd_sls::Data;
use fleetd_sls::target::Target;
use fleetd_store::Record;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{DataSource, Jobs, Part, Query, Work};
use crate::api::Outcome;
use crate::facts::has_line_break;
use crate::links::Link;
use crate::revisions::Revision;

pub(crate) const SWITCHED_OFF: &str = "the mine is switched off; set `mine: {enabled: true}` in fleet.yaml";

/// One machine's entries, by name.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct MineEntries(BTreeMap<String, Entry>);

impl Record for MineEntries {
    type Key = NodeId;
    const TABLE: &'static str = "mine";
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Entry {
    value: Value,
    /// The kind and the text of a target that a reader must match.
    readers: Option<(String, String)>,
}

/// Reads an entry of `mine_functions`.
fn definition(name: &str, written: &Value) -> (Call, Option<(String, String)>) {
    let mut call = Call::from_items(name, written);
    let mut take = |option: &str| call.kwargs.shift_remove(option).as_ref().and_then(scalar_text);
    let (function, kind, readers) = (take("mine_function"), take("allow_tgt_type"), take("allow_tgt"));
    call.function = function.unwrap_or(call.function);
    (call, readers.map(|readers| (kind.unwrap_or_else(|| "glob".into()), readers)))
}

impl Jobs {
    /// Runs the machine's mine functions and stores what they give. The error names those that are left out.
    pub(super) async fn update_mine(&self, link: &Link) -> Result<(), String> {
        let revision = self.registry.revisions.of_or_empty(&link.id);
        let settings = &revision.fleet.settings.mine;
        if !settings.enabled {
            return Err(SWITCHED_OFF.into());
        }
        let part = Part::One { key: "mine_functions".into(), default: Value::Null };
        let query = Work::Show(Query::Data(DataSource::Pillar, part), None);
        let Outcome::Value { value: from_pillar, .. } = self.answer(link, &revision, &query).await else {
            return Err("the pillar does not compile; see `pillar.items`".into());
        };
        let mut functions = settings.functions.clone();
        functions.extend(from_pillar.as_object().cloned().unwrap_or_default());

        let (mut published, mut room, mut problems) = (MineEntries::default(), limits::MINE, Vec::new());
        for (name, written) in &functions {
            let (call, readers) = definition(name, written);
            let outcome = match Work::parse(call) {
                Ok(work) => self.answer(link, &revision, &work).await,
                Err(error) => Outcome::Error(error.into()),
            };
            let problem = match outcome {
                // A machine could write its own YAML into another's states with one.
                Outcome::Value { value, .. } if has_line_break(&value) && !settings.multiline.contains(name) => {
                    "its value has a line break; list it under `mine.multiline` if the templates quote it".into()
                }
                Outcome::Value { value, success: true } => match room.checked_sub(value.to_string().len()) {
                    Some(left) => {
                        room = left;
                        published.0.insert(name.clone(), Entry { value, readers });
                        continue;
                    }
                    None => format!("it is over the limit of {}", limits::bytes(limits::MINE)),
                },
                Outcome::NoAnswer(reason) => return Err(reason),
                Outcome::Error(error) => error,
                _ => "it failed".into(),
            };
            problems.push(format!("{name} is left out of the mine: {problem}"));
        }
        let stored = self
            .mine
            .update(&link.id, |slot| self.registry.keys.is_accepted(&link.id).then(|| *slot = Some(published.clone())));
        stored.await.map_err(|error| error.to_string())?;
        if problems.is_empty() { Ok(()) } else { Err(problems.join("\n")) }
    }

    /// An update that nobody asked for, whose problems go to the log.
    pub async fn refresh_mine(&self, link: &Link) {
        if self.registry.revisions.of_or_empty(&link.id).fleet.settings.mine.enabled
            && let Err(problems) = Box::pin(self.update_mine(link)).await
        {
            log::warn!("{}: {problems}", link.id);
        }
    }

    /// `mine.get`, as `reader` may see it.
    pub(crate) fn read_mine(&self, reader: &NodeId, revision: &Arc<Revision>, call: &Call) -> Result<Value, Problem> {
        let settings = &revision.fleet.settings;
        if !settings.mine.enabled {
            return Err(SWITCHED_OFF.into());
        }
        let arguments = MINE_GET.bind(call)?;
        let text = |name: &str| {
            arguments.get(name).filter(|value| !value.is_null()).map(|value| match Data::from(value) {
                Data::List(items) => items.iter().map(Data::to_string).collect::<Vec<_>>().join(","),
                other => other.to_string(),
            })
        };
        let kind = text("tgt_type").or_else(|| text("expr_form")).unwrap_or_else(|| "glob".into());
        let target = Target::of_kind(&kind, &text("tgt").unwrap_or_default(), &settings.nodegroups)?;
        let is_left_out = |id: &NodeId| id == reader && arguments.get("exclude_minion") == Some(&Value::Bool(true));
        let ids = self.publishers(revision, &target, is_left_out);
        let may_read = |entry: &Entry, publisher: &NodeId| {
            let is_across_scopes = !self.registry.is_in_scope(revision.scope.as_ref(), publisher);
            let Some((kind, readers)) = &entry.readers else { return !is_across_scopes };
            match is_across_scopes {
                true => self.is_named_in_published_files(reader, kind, readers),
                false => Target::of_kind(kind, readers, &settings.nodegroups)
                    .is_ok_and(|readers| !self.registry.select([reader.clone()], &readers, None).is_empty()),
            }
        };
        let by_machine = |name: &str| -> JsonMap {
            let value = |id: &NodeId| Some(self.mine.get(id)?.0.get(name).filter(|it| may_read(it, id))?.value.clone());
            ids.iter().filter_map(|id| Some((id.to_string(), value(id)?))).collect()
        };
        let names = text("fun").unwrap_or_default();
        Ok(match names.contains(',') || arguments["fun"].is_array() {
            true => {
                names.split(',').map(|name| (name, by_machine(name))).filter(|(_, found)| !found.is_empty()).collect()
            }
            false => by_machine(&names).into(),
        })
    }

    /// The machines that the target of a `mine.get` means.
    fn publishers(&self, revision: &Revision, target: &Target, is_left_out: impl Fn(&NodeId) -> bool) -> Vec<NodeId> {
        let registry = &self.registry;
        let mut ids: Vec<NodeId> = registry.keys.accepted_ids().filter(|id| !is_left_out(id)).collect();
        if let Some(scope) = &revision.scope {
            // A pillar is matched unmasked, so a match would confirm a guess at another's secret.
            ids.retain(|id| !target.grains().contains(&"*") || registry.is_in_scope(Some(scope), id));
            return registry.select(ids, target, None);
        }
        // No edit within a scope may put a machine into the templates of the others.
        let published = registry.revisions.loaded().newest();
        let is_scoped = |id: &NodeId| registry.revisions.of_or_empty(id).scope.is_some();
        let (mut scoped, others): (Vec<_>, Vec<_>) = ids.into_iter().partition(is_scoped);
        scoped.retain(|id| published.as_ref().is_some_and(|published| published.fleet.machines.contains_key(id)));
        let mut found =
            [registry.select(others, target, None), registry.select(scoped, target, published.as_ref())].concat();
        found.sort();
        found
    }

    /// Whether `allow_tgt` means the reader by its name or its tags, which its own scope cannot change there.
    fn is_named_in_published_files(&self, reader: &NodeId, kind: &str, readers: &str) -> bool {
        let Some(published) = self.registry.revisions.loaded().newest() else { return false };
        let Ok(readers) = Target::of_kind(kind, readers, &published.fleet.settings.nodegroups) else { return false };
        published.fleet.machines.contains_key(reader)
            && readers.grains().is_empty()
            && !self.registry.select([reader.clone()], &readers, Some(&published)).is_empty()
    }
}
