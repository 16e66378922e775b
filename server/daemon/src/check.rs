//! Finds the mistakes in a fleet directory without touching a machine.

use fleetd_provision::fleet::Site;
use fleetd_provision::vm::Family;
use fleetd_shared::JsonMap;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::counted;
use fleetd_sls::{Answers, Secrets, Selection, Stop, Subject};
use serde_json::{Value, json};

use crate::revision::Revision;

/// What a check found, each thing once, with the machines that it concerns.
#[derive(Default)]
pub struct Findings {
    found: Vec<(Diagnostic, Vec<NodeId>)>,
    pub states: usize,
    /// Machines whose states ask about the host, and so could be followed only that far.
    pub unfinished: Vec<NodeId>,
}

impl Findings {
    pub fn into_diagnostics(self, revision: &Revision) -> Vec<Diagnostic> {
        let describe = |(diagnostic, ids): (Diagnostic, Vec<NodeId>)| match &ids[..] {
            [] => diagnostic,
            [id] => diagnostic.note(format!("for {id}")),
            [id, others @ ..] => diagnostic.note(format!("for {id} and {}", counted(others.len(), "other machine"))),
        };
        let mut diagnostics: Vec<Diagnostic> = self.found.into_iter().map(describe).collect();
        revision.vault.mask_diagnostics(&mut diagnostics);
        diagnostics
    }

    fn add(&mut self, diagnostic: Diagnostic, id: Option<&NodeId>) {
        const ENOUGH: usize = 200;
        let is_full = self.found.len() >= ENOUGH
            && (!diagnostic.is_error() || self.found.iter().any(|(found, _)| found.is_error()));
        match self.found.iter_mut().find(|(found, _)| {
            (found.severity, &found.message, &found.place)
                == (diagnostic.severity, &diagnostic.message, &diagnostic.place)
        }) {
            Some((_, ids)) => ids.extend(id.filter(|id| ids.last() != Some(id)).cloned()),
            None if is_full => {}
            None => self.found.push((diagnostic, id.cloned().into_iter().collect())),
        }
    }

    /// Compiles one machine's highstate.
    pub fn compile(&mut self, revision: &Revision, subject: &Subject) {
        let diagnostics = match revision.compiler.compile(subject, &Selection::Highstate, &Answers::default()) {
            Ok(compiled) => {
                self.states += compiled.states.len();
                compiled.findings
            }
            Err(Stop::Failed(mistakes)) => mistakes,
            Err(Stop::Ask(_)) => return self.unfinished.push(subject.id.clone()),
        };
        diagnostics.into_iter().for_each(|diagnostic| self.add(diagnostic, Some(&subject.id)));
    }

    /// For a machine's own grains. If only they cause a mistake it is a warning, or one machine could block the fleet.
    pub(crate) fn compile_claimed(&mut self, revision: &Revision, subject: &Subject, sample: impl FnOnce() -> Subject) {
        let find = |subject: &Subject| {
            let mut findings = Self::default();
            findings.compile(revision, subject);
            findings.found.into_iter().map(|(diagnostic, _)| diagnostic).collect::<Vec<_>>()
        };
        let found = find(subject);
        let is_own = found.iter().any(Diagnostic::is_error) && !find(&sample()).iter().any(Diagnostic::is_error);
        for diagnostic in found {
            self.add(if is_own { diagnostic.into_warning() } else { diagnostic }, Some(&subject.id));
        }
    }

    /// Checks that each site's credentials can be had.
    pub fn sites(&mut self, revision: &Revision) {
        for site in revision.fleet.sites.values() {
            let Site::Proxmox(site) = site else { continue };
            if !site.token.is_reference {
                let in_the_clear = site.token.explain(
                    "the token is in the clear; run `fleetd secret set pve-token`, and write `!secret pve-token`",
                );
                self.add(in_the_clear.into_warning(), None);
            } else if let Err(message) = revision.vault.reveal(site.token.text.expose()) {
                self.add(site.token.explain(&message), None);
            }
        }
    }
}

/// Every declared machine with sample grains. A directory that declares none is tried on one machine of each family.
pub fn offline(revision: &Revision) -> Findings {
    let mut findings = Findings::default();
    findings.sites(revision);
    let mut machines: Vec<(NodeId, Family)> =
        revision.fleet.machines.iter().map(|(id, machine)| (id.clone(), machine.family)).collect();
    if machines.is_empty() {
        let samples = [("sample-debian", Family::Debian), ("sample-redhat", Family::Redhat)];
        machines.extend(samples.into_iter().filter_map(|(id, family)| Some((id.parse().ok()?, family))));
    }
    for (id, family) in machines {
        findings.compile(revision, &revision.subject(&id, sample_grains(revision, &id, family), None));
    }
    findings
}

/// The grains of a machine that does not exist yet.
pub(crate) fn sample_grains(revision: &Revision, id: &NodeId, family: Family) -> JsonMap {
    let declared = revision.fleet.machines.get(id).and_then(|machine| machine.address);
    let ip = declared.map_or("192.0.2.10".into(), |address| address.to_string());
    let domain = id
        .as_str()
        .split_once('.')
        .map(|(_, domain)| domain)
        .or(revision.fleet.settings.domain.as_deref())
        .unwrap_or_default();
    let (os, fullname, release, codename, arch) = match family {
        Family::Debian => ("Debian", "Debian GNU/Linux", 13, "trixie", "amd64"),
        Family::Redhat => ("Rocky", "Rocky Linux", 9, "Blue Onyx", "x86_64"),
    };
    let system = json!({
        "os": os, "os_family": if family == Family::Debian { "Debian" } else { "RedHat" }, "osfullname": fullname,
        "osrelease": release.to_string(), "osrelease_info": [release], "osmajorrelease": release, "oscodename": codename,
        "osfinger": format!("{}-{release}", if family == Family::Debian { os } else { fullname }), "osarch": arch,
        "lsb_distrib_id": fullname, "lsb_distrib_release": release.to_string(), "lsb_distrib_codename": codename,
        "kernel": "Linux", "kernelrelease": "6.12.0", "kernelversion": "#1 SMP", "init": "systemd", "machine_id": "0".repeat(32),
        "uid": 0, "gid": 0, "username": "root", "groupname": "root", "shell": "/bin/sh", "path": "/usr/sbin:/usr/bin",
    });
    let hardware = json!({
        "cpuarch": "x86_64", "cpu_model": "QEMU Virtual CPU", "cpu_flags": [], "num_cpus": 2, "mem_total": 2048, "swap_total": 0,
        "virtual": "kvm", "manufacturer": "QEMU", "productname": "Standard PC", "efi": false,
    });
    let network = json!({
        "host": id.host(), "nodename": id.host(), "localhost": id.host(), "domain": domain,
        "fqdn": format!("{}.{domain}", id.host()).trim_end_matches('.'),
        "ipv4": ["127.0.0.1", ip], "ipv6": ["::1"], "ip_interfaces": {"eth0": [ip], "lo": ["127.0.0.1", "::1"]},
        "ip4_interfaces": {"eth0": [ip], "lo": ["127.0.0.1"]}, "ip6_interfaces": {"eth0": [], "lo": ["::1"]},
        "hwaddr_interfaces": {"eth0": "02:00:00:00:00:01", "lo": "00:00:00:00:00:00"},
        "dns": {"nameservers": ["192.0.2.1"], "search": []},
    });
    [system, hardware, network]
        .iter()
        .filter_map(Value::as_object)
        .flatten()
        .map(|(name, grain)| (name.clone(), grain.clone()))
        .collect()
}
