//! What an agent says about its machine: checked, and then stored.

use anyhow::{Result, ensure};
use fleetd_shared::service::ServiceReport;
use fleetd_shared::text::printable;
use fleetd_shared::wire::Json;
use fleetd_shared::{JsonMap, limits};

use super::Link;
use crate::api::KeyState;
use crate::machines::{Facts, without_line_breaks};
use crate::server::Server;

pub(super) fn is_accepted(server: &Server, link: &Link) -> bool {
    server.keys.get(&link.id).and_then(|enrolment| enrolment.state_of(link.key)) == Some(KeyState::Accepted)
}

pub(super) async fn update_facts(server: &Server, link: &Link, mut change: impl FnMut(&mut Facts)) -> Result<()> {
    server.facts.update(&link.id, |slot| slot.as_mut().filter(|_| is_accepted(server, link)).map(&mut change)).await?;
    Ok(())
}

/// Stores the grains that an agent sent, and returns those that are fit to use.
pub(crate) async fn take_grains(server: &Server, link: &Link, grains: &Json<JsonMap>) -> Result<JsonMap> {
    let grains = checked_grains(link, grains)?;
    let text = serde_json::to_string(&grains)?;
    update_facts(server, link, |facts| facts.grains.clone_from(&text)).await.map(|()| grains)
}

/// Reports come on more than one stream, so an older one may arrive later.
pub(crate) async fn take_services(server: &Server, link: &Link, services: &Json<ServiceReport>) -> Result<()> {
    let (sequence, report) = checked_report(server, link, services)?;
    let mut seen = link.services_seen.lock().await;
    if sequence > *seen {
        update_facts(server, link, |facts| facts.report = report.clone()).await?;
        *seen = sequence;
    }
    Ok(())
}

pub(super) fn checked_grains(link: &Link, grains: &Json<JsonMap>) -> Result<JsonMap> {
    ensure!(grains.size() <= limits::GRAINS, "its grains are over the limit of {}", limits::bytes(limits::GRAINS));
    Ok(without_line_breaks(&link.id, grains.open()?))
}

/// Without its sequence number, which would make every report differ from the stored one.
pub(super) fn checked_report(
    server: &Server,
    link: &Link,
    report: &Json<ServiceReport>,
) -> Result<(u64, ServiceReport)> {
    let mut report = report.open()?.within_rules();
    mask_checks(server, link, &mut report);
    let known = server.facts.get(&link.id);
    for problem in
        report.problems.iter().filter(|new| known.as_ref().is_none_or(|old| !old.report.problems.contains(new)))
    {
        log::warn!("{}: {}", link.id, printable(problem).replace('\n', " "));
    }
    Ok((std::mem::take(&mut report.sequence), report))
}

fn mask_checks(server: &Server, link: &Link, report: &mut ServiceReport) {
    let revision = server.revisions.of_or_empty(&link.id);
    if revision.vault.is_empty() || report.checks.iter().all(|check| check.output.is_empty()) {
        return;
    }
    let grains = server.facts.get(&link.id).map(|facts| facts.grains()).unwrap_or_default();
    let pillar = tokio::task::block_in_place(|| revision.compiler.pillar(&server.subject(&link.id, &revision, grains)));
    match pillar.map(|pillar| revision.vault.known_from(&pillar.to_json())) {
        Ok(vault) => report.checks.iter_mut().for_each(|check| vault.mask(&mut check.output)),
        Err(_) => report.checks.iter_mut().for_each(|check| check.output.clear()),
    }
}
