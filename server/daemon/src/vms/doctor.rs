//! `fleetd doctor`: each site's own examination, and whether its guests could reach this server.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use fleetd_provision::fleet::Site;
use fleetd_provision::providers::{Examination, Finding};
use fleetd_provision::vm::{Addressing, VmSpec};
use fleetd_shared::address::HostPort;
use fleetd_sls::Secrets;
use futures_util::future::join_all;

use super::{own_addresses, sites};
use crate::api::{Caller, SiteQuery};
use crate::error::Result;
use crate::revision::Revision;
use crate::server::Server;

const CHECK: &str = "guests reach the server";

pub(crate) async fn examine(
    server: &Server,
    query: SiteQuery,
    caller: &Caller,
) -> Result<BTreeMap<String, Examination>> {
    let Some(revision) = sites::revision_for(server, &query, caller).await? else { return Ok(BTreeMap::new()) };
    let fleet = &revision.fleet;
    let has_agent = !server.agent_binaries.list().await.is_empty();
    let examine = async |name: &String| {
        let specs: Vec<&VmSpec> = fleet
            .machines
            .values()
            .filter_map(|machine| Some(&machine.vm.as_ref()?.spec))
            .filter(|spec| spec.site == *name)
            .collect();
        let mut examination = match sites::provider(server, &revision, &fleet.sites[name]) {
            Ok(provider) => provider.examine(&specs, &fleet.own_networks(name)).await,
            Err(mistake) => Examination {
                findings: vec![Finding::failed("declaration", mistake.one_line(), "correct it in fleet.yaml")],
                ..Examination::default()
            },
        };
        let linked = server
            .vms
            .all()
            .into_iter()
            .find(|(id, record)| record.vm.spec.site == *name && server.reach(id).is_some());
        examination.findings.push(match linked {
            Some((id, _)) => Finding::ok(CHECK, format!("{id} is linked")),
            None => way_home(fleet.settings.servers.first(), server.config.listen, &own_addresses(), &specs),
        });
        examination.findings.extend((!has_agent && server.local.is_none()).then(|| {
            Finding::failed("agent", server.agent_binaries.none_found(), "install fleetd-agent on the server")
        }));
        examination
            .findings
            .extend(exporter_login(&revision).filter(|_| matches!(fleet.sites[name], Site::Proxmox(_))));
        (name.clone(), examination)
    };
    Ok(join_all(fleet.sites.keys().filter(|site| query.covers(site)).map(examine)).await.into_iter().collect())
}

/// For a fleet that uses `fleetd.pve_exporter`, whose token should be able to read and no more.
fn exporter_login(revision: &Revision) -> Option<Finding> {
    const FORMULA: &str = "fleetd.pve_exporter";
    const SECRET: &str = "pve-exporter-token";
    let mut declared = revision.fleet.machines.values().flat_map(|machine| &machine.states);
    let is_used = declared.any(|name| name.as_text() == Some(FORMULA))
        || revision.tree.source("states/top.sls").is_ok_and(|top| top.text.contains(FORMULA));
    let steps = [
        "pveum user add prometheus@pve",
        "pveum acl modify / --users prometheus@pve --roles PVEAuditor",
        "pveum user token add prometheus@pve exporter --privsep 0",
        &format!("and here, with prometheus@pve!exporter=VALUE as the secret: fleetd secret set {SECRET}"),
    ];
    is_used.then(|| match revision.vault.reveal(SECRET) {
        Ok(_) => Finding::ok(FORMULA, format!("the secret {SECRET} is set")),
        Err(_) => Finding::warning(FORMULA, "it needs a read-only token; on the node, run", steps.join("\n")),
    })
}

/// What can be told without a guest.
fn way_home(dialled: Option<&HostPort>, listen: SocketAddr, own: &[IpAddr], specs: &[&VmSpec]) -> Finding {
    let choices = own.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(", ");
    let set = format!("set `fleet.server` to an address that guests can reach; this machine has {choices}");
    let Some(dialled) = dialled else { return Finding::failed(CHECK, "`fleet.server` is not set", set) };
    let Ok(ip) = dialled.host.parse::<IpAddr>() else {
        return Finding::warning(
            CHECK,
            format!("guests must resolve {dialled}, and none has called yet"),
            "check the `dns` of their networks",
        );
    };
    let is_cut_off = |spec: &&&VmSpec| {
        let is_apart = |nic: &fleetd_provision::vm::Nic| {
            matches!(nic.addressing, Addressing::Static(net) if !net.contains(&ip))
                && nic.gateway.is_none()
                && nic.addressing6.is_none()
        };
        !spec.agentless && !spec.nics.is_empty() && spec.nics.iter().all(is_apart)
    };
    match specs.iter().find(is_cut_off) {
        _ if ip.is_loopback() => Finding::warning(CHECK, format!("in a guest, {ip} is the guest itself"), set),
        _ if !listen.ip().is_unspecified() && listen.ip() != ip && own.contains(&ip) => Finding::failed(
            CHECK,
            format!("the server listens only on {listen}"),
            format!("start it with --listen {ip}"),
        ),
        Some(spec) => {
            Finding::failed(CHECK, format!("{} has no route to {ip}", spec.name), "give its network a `gateway`")
        }
        None if !own.contains(&ip) => Finding::warning(
            CHECK,
            format!("{ip} is not an address of this machine"),
            format!("forward TCP and UDP to port {}, or {set}", listen.port()),
        ),
        None => Finding::ok(
            CHECK,
            format!("{ip} is this machine's; any firewall must let TCP and UDP through to port {}", listen.port()),
        ),
    }
}

#[cfg(test)]
mod tests {
    use fleetd_provision::providers::Verdict::{Failed, Ok, Warning};

    use super::*;

    #[test]
    fn the_way_home_is_judged_by_what_the_server_has_and_listens_on() {
        let own = ["192.0.2.5".parse().unwrap()];
        for (dialled, listen, verdict) in [
            ("192.0.2.5", "0.0.0.0:4505", Ok),
            ("192.0.2.5", "127.0.0.1:4505", Failed),
            ("192.0.2.6", "0.0.0.0:4505", Warning),
            ("127.0.0.1", "0.0.0.0:4505", Warning),
        ] {
            assert_eq!(
                way_home(Some(&dialled.parse().unwrap()), listen.parse().unwrap(), &own, &[]).verdict,
                verdict,
                "{dialled} {listen}"
            );
        }
    }
}
