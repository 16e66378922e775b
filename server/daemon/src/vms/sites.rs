//! From a site's declaration to its provider.

use std::io::Read;
use std::sync::Arc;

use fleetd_provision::fleet::{ProxmoxSite, Site, Trust};
use fleetd_provision::providers::libvirt::Libvirt;
use fleetd_provision::providers::proxmox::{ApiToken, Login, Proxmox, Roots};
use fleetd_provision::providers::{Provider, ProviderError, Setting};
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::text::did_you_mean;
use fleetd_shared::{fs, limits};

use crate::api::{Caller, SiteQuery};
use crate::error::{Error, Result};
use crate::revision::Revision;
use crate::server::Server;

/// The site as the newest revision in use has it.
pub(super) fn current(server: &Server, site: &str) -> Result<(Arc<Revision>, Arc<dyn Provider>), String> {
    let revision = server.revisions.with_site(site).ok_or_else(|| format!("no revision declares the site {site}"))?;
    let provider = provider(server, &revision, &revision.fleet.sites[site]).map_err(|mistake| mistake.one_line())?;
    Ok((revision, provider))
}

pub(super) async fn revision_for(server: &Server, query: &SiteQuery, caller: &Caller) -> Result<Option<Arc<Revision>>> {
    super::credentials::guard(server, caller, query.snapshot).await?;
    let revision = match query.snapshot {
        Some(snapshot) => Some(server.revisions.open(snapshot).await?),
        None => server.revisions.for_fleet(),
    };
    match revision.as_ref().zip(query.site.as_ref()) {
        Some((revision, site)) if !revision.fleet.sites.contains_key(site) => Err(Error::Invalid(format!(
            "there is no site `{site}`; {}",
            did_you_mean(site, revision.fleet.sites.keys())
        ))),
        _ => Ok(revision),
    }
}

pub(super) fn provider(server: &Server, revision: &Revision, site: &Site) -> Result<Arc<dyn Provider>, Diagnostic> {
    match site {
        Site::Broken(mistake) => Err(mistake.clone()),
        Site::Libvirt(libvirt) => Ok(Arc::new(Libvirt::new(
            libvirt.clone(),
            server.fleet_id.clone(),
            server.ssh_key.clone(),
            server.config.data_dir.join("libvirt"),
        ))),
        Site::Local(local) => match &server.local {
            Some(provider) => Ok(provider.clone()),
            None => Err(local.at.error("only `fleetd dev` runs local machines").hint("use `proxmox:` for this site")),
        },
        Site::Proxmox(proxmox) => {
            let credential = &proxmox.token;
            let text = if credential.is_reference {
                revision.vault.credential(credential.text.expose())
            } else {
                Ok(credential.text.clone())
            };
            let login = text.and_then(|text| match &proxmox.user {
                Some(user) => Ok(Login::Password { user: user.clone(), password: text }),
                None => ApiToken::parse(&text).map(Login::Token),
            });
            let provider = Proxmox::new(
                (**proxmox).clone(),
                login.map_err(|problem| credential.explain(problem))?,
                roots(revision, proxmox)?,
                server.fleet_id.clone(),
                server.ssh_key.clone(),
            );
            Ok(Arc::new(provider.map_err(|error| locate(site, &error))?))
        }
    }
}

fn roots(revision: &Revision, site: &ProxmoxSite) -> Result<Roots, Diagnostic> {
    let path = match &site.trust {
        Trust::Fingerprint(digest) => return Ok(Roots::Pinned(*digest)),
        Trust::SystemRoots => return Ok(Roots::System),
        Trust::CaFile(path) => path,
    };
    let mut pem = Vec::new();
    let read = if path.starts_with('/') {
        fs::read_limited(path.as_ref(), limits::TEXT).map(|bytes| pem = bytes)
    } else {
        revision
            .tree
            .open(path.trim_start_matches("./"))
            .and_then(|file| file.take(limits::TEXT as u64).read_to_end(&mut pem))
            .map(drop)
    };
    read.map(|()| Roots::Pem(pem)).map_err(|error| {
        let unreadable = site.url_at.error(format!("cannot read the site's `ca_file` {path}: {error}"));
        unreadable.hint("name a *.pem or *.crt file beside fleet.yaml, or an absolute path on the server")
    })
}

/// Points an error at the setting that caused it.
pub(super) fn locate(site: &Site, error: &ProviderError) -> Diagnostic {
    match (site, error) {
        (Site::Proxmox(site), ProviderError::Misconfigured { setting, message }) => match setting {
            Setting::Url => site.url_at.explain(message.as_str()),
            Setting::Token => site.token.explain(message.as_str()),
            Setting::Snippets => {
                site.snippets.as_ref().map_or(&site.url_at, |snippets| &snippets.at).explain(message.as_str())
            }
        },
        (Site::Libvirt(site), ProviderError::Misconfigured { message, .. }) => site.at.explain(message.as_str()),
        _ => Diagnostic::error(error.to_string()),
    }
}
