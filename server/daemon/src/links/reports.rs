//! What an agent says about its machine: checked, and then stored.

use anyhow::{Result, ensure};
use fleetd_shared::names::NodeId;
use fleetd_shared::service::ServiceReport;
use fleetd_shared::text::printable;
use fleetd_shared::wire::Json;
use fleetd_shared::{JsonMap, limits};
use fleetd_store::StoreError;
use jiff::Timestamp;

use super::{Link, Links};
use crate::api::KeyState;
use crate::facts::{Facts, without_line_breaks};

impl Links {
    pub(super) fn is_accepted(&self, link: &Link) -> bool {
        self.registry.keys.state_of(&link.id, link.key) == Some(KeyState::Accepted)
    }

    pub(super) async fn update_facts(&self, link: &Link, mut change: impl FnMut(&mut Facts)) -> Result<()> {
        self.registry
            .facts
            .update(&link.id, |slot| slot.as_mut().filter(|_| self.is_accepted(link)).map(&mut change))
            .await?;
        Ok(())
    }

    pub async fn forget_facts(&self, id: &NodeId) -> Result<(), StoreError> {
        self.registry.facts.remove(id).await
    }

    pub async fn copy_facts(&self, from: &NodeId, to: &NodeId) -> Result<(), StoreError> {
        self.registry.facts.copy(from, to).await
    }

    /// Stores the grains that an agent sent, and returns those that are fit to use.
    pub async fn take_grains(&self, link: &Link, grains: &Json<JsonMap>) -> Result<JsonMap> {
        let grains = checked_grains(link, grains)?;
        let text = serde_json::to_string(&grains)?;
        self.update_facts(link, |facts| facts.grains.clone_from(&text)).await.map(|()| grains)
    }

    /// Reports come on more than one stream, so an older one may arrive later.
    pub async fn take_services(&self, link: &Link, services: &Json<ServiceReport>) -> Result<()> {
        let (sequence, report) = self.checked_report(link, services)?;
        let mut seen = link.services_seen.lock().await;
        if sequence > *seen {
            let take = |facts: &mut Facts| {
                facts.report = report.clone();
                facts.date_checks(Timestamp::now());
            };
            self.update_facts(link, take).await?;
            *seen = sequence;
        }
        Ok(())
    }

    /// Without its sequence number, which would make every report differ from the stored one.
    pub(super) fn checked_report(&self, link: &Link, report: &Json<ServiceReport>) -> Result<(u64, ServiceReport)> {
        let mut report = report.open()?.within_rules();
        self.keep_out_secrets(link, &mut report);
        let known = self.registry.facts.get(&link.id);
        for problem in
            report.problems.iter().filter(|new| known.as_ref().is_none_or(|old| !old.report.problems.contains(new)))
        {
            log::warn!("{}: {}", link.id, printable(problem).replace('\n', " "));
        }
        Ok((std::mem::take(&mut report.sequence), report))
    }

    /// All of a report is served to those who may read discovery.
    fn keep_out_secrets(&self, link: &Link, report: &mut ServiceReport) {
        let revision = self.registry.revisions.of_or_empty(&link.id);
        if revision.vault.is_empty() || !report.has_free_text() {
            return;
        }
        let grains = self.registry.claimed_grains(&link.id);
        let pillar = tokio::task::block_in_place(|| {
            revision.compiler.pillar(&self.registry.subject(&link.id, &revision, grains))
        });
        let Ok(pillar) = pillar else {
            // Nothing says which secrets it has, so no new text of its own is served.
            let known = self.registry.facts.get(&link.id).map(|facts| facts.report.clone()).unwrap_or_default();
            (report.services, report.meta) = (known.services, known.meta);
            report.checks.iter_mut().for_each(|check| check.output.clear());
            report.problems = vec!["its services stay as they were, because its pillar does not compile".into()];
            return;
        };
        let vault = revision.vault.known_from(&pillar.to_json());
        if !revision.tree.edition().is_first() {
            report.refuse_secrets(|text| vault.is_in(text));
        }
        let of_checks =
            report.checks.iter_mut().flat_map(|check| [&mut check.output, &mut check.notes, &mut check.name]);
        of_checks.chain(&mut report.problems).for_each(|text| vault.mask(text));
    }
}

pub(super) fn checked_grains(link: &Link, grains: &Json<JsonMap>) -> Result<JsonMap> {
    ensure!(grains.size() <= limits::GRAINS, "its grains are over the limit of {}", limits::bytes(limits::GRAINS));
    Ok(without_line_breaks(&link.id, grains.open()?))
}
