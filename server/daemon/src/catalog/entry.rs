//! A member as it was last worked out. Seeing that nothing of it has changed costs far less than making it again.

use std::any::Any;
use std::sync::{Arc, OnceLock, Weak};

use fleetd_shared::names::NodeId;

use super::{Catalog, LiveState, Sources, sd};
use crate::api::Member;

/// Records never change in place, so their addresses tell them apart. Being weak, this keeps no old one's content.
type Origin = Option<Weak<dyn Any + Send + Sync>>;

pub(crate) struct Entry {
    pub member: Arc<Member>,
    origins: [Origin; 3],
    live: LiveState,
    target_groups: OnceLock<Vec<Option<Box<str>>>>,
}

fn origin<T: Any + Send + Sync>(record: Option<&Arc<T>>) -> Origin {
    record.map(|record| Arc::downgrade(record) as _)
}

impl Entry {
    /// Every accepted machine that has reported, dead or alive, and those with no agent that have declared services.
    pub fn all(catalog: &Catalog, earlier: &[Arc<Self>]) -> Vec<Arc<Self>> {
        let mut ids: Vec<NodeId> = catalog.registry.facts.all().into_iter().map(|(id, _)| id).collect();
        ids.extend(catalog.registry.revisions.declared_ids());
        ids.sort();
        ids.dedup();
        let mut earlier = earlier.iter().peekable();
        let entry = |id: &NodeId| {
            while earlier.next_if(|entry| entry.member.id < *id).is_some() {}
            Self::of(catalog, id, earlier.next_if(|entry| entry.member.id == *id))
        };
        ids.iter().filter_map(entry).collect()
    }

    fn of(catalog: &Catalog, id: &NodeId, earlier: Option<&Arc<Self>>) -> Option<Arc<Self>> {
        let sources = Sources::of(catalog, id);
        let origins =
            [origin(Some(&sources.revision)), origin(sources.record.as_ref()), origin(sources.facts.as_ref())];
        let addresses = |origins: &[Origin; 3]| origins.each_ref().map(|it| it.as_ref().map(|it| it.as_ptr().addr()));
        match earlier {
            Some(same) if same.live == sources.live && addresses(&same.origins) == addresses(&origins) => {
                Some(same.clone())
            }
            _ => {
                let member = Arc::new(sources.member(&catalog.registry, id)?);
                Some(Arc::new(Self { member, origins, live: sources.live, target_groups: OnceLock::new() }))
            }
        }
    }

    /// The JSON of each of its services that has a port, in their order.
    pub fn target_groups(&self) -> &[Option<Box<str>>] {
        let text = |service| Some(serde_json::to_string(&sd::group(&self.member, service)?).ok()?.into());
        self.target_groups.get_or_init(|| self.member.services.iter().map(text).collect())
    }
}
