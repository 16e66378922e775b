//! The flags that set up a provider, and their keys in `server.yaml`. The fleet directory has no say in them.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use fleetd_shared::diagnostic::{Diagnostic, Problem, Source};
use fleetd_shared::secret::Secret;
use fleetd_shared::units::{parse_duration, show_duration};
use fleetd_shared::yaml::{self, Fields, Node};
use fleetd_shared::{fs, limits, text};
use openidconnect::IssuerUrl;
use reqwest::{Certificate, Url};

use super::groups::Groups;

/// It is known only so that its refusal does not show the line that it is on.
const INLINE_SECRET: &str = "oidc-client-secret";
pub(crate) const OIDC_SETTINGS: &[&str] = &[
    "oidc-issuer",
    "oidc-client-id",
    "oidc-client-secret-file",
    "oidc-console-url",
    "oidc-groups",
    "oidc-scopes",
    "oidc-name-claim",
    "oidc-groups-claim",
    "oidc-ca-file",
    "oidc-sign-in-life",
    INLINE_SECRET,
];

#[derive(Debug, Default, clap::Args)]
pub(crate) struct OidcFlags {
    /// Let people sign in through this OpenID Connect provider, like https://id.example/realms/main
    #[arg(long, value_name = "URL")]
    oidc_issuer: Option<String>,
    /// The id of fleetd's client at the provider
    #[arg(long, value_name = "ID")]
    oidc_client_id: Option<String>,
    /// Holds that client's secret
    #[arg(long, value_name = "FILE")]
    oidc_client_secret_file: Option<String>,
    /// Where people reach this server, like https://fleet.example:7451
    #[arg(long, value_name = "URL")]
    oidc_console_url: Option<String>,
    /// The role of each group, like '{ops: admin, qa: {role: operator, sites: [staging]}}'
    #[arg(long, value_name = "YAML")]
    oidc_groups: Option<String>,
    /// What to ask the provider for, besides openid [default: profile and email, and groups if it offers that]
    #[arg(long, value_name = "'SCOPE …'")]
    oidc_scopes: Option<String>,
    /// The claim that names a person [default: preferred_username, else email, else sub]
    #[arg(long, value_name = "CLAIM")]
    oidc_name_claim: Option<String>,
    /// The claim that lists a person's groups, which may be a path like realm_access.roles [default: groups]
    #[arg(long, value_name = "CLAIM")]
    oidc_groups_claim: Option<String>,
    /// The authority that signs the provider's certificate, as PEM [default: the system's roots]
    #[arg(long, value_name = "FILE")]
    oidc_ca_file: Option<String>,
    /// How long a person stays signed in [default: 12h, which is the most]
    #[arg(long, value_name = "TIME")]
    oidc_sign_in_life: Option<String>,
}

#[derive(Debug, Clone)]
pub struct OidcSettings {
    pub(super) issuer: IssuerUrl,
    pub(super) client_id: String,
    pub(super) client_secret: Secret,
    /// An origin, with no slash at its end.
    pub(super) console_url: String,
    pub(super) groups: Groups,
    pub(super) scopes: Option<Vec<String>>,
    pub(super) name_claim: Option<String>,
    pub(super) groups_claim: String,
    pub(super) authorities: Option<Vec<Certificate>>,
    pub(super) sign_in_life: Duration,
}

impl OidcSettings {
    /// `None` if nothing is set. It asks the provider nothing, so a server starts while that is down.
    pub(crate) fn load(flags: OidcFlags, file: &Fields<'_>) -> Result<Option<Self>, Diagnostic> {
        if let Some(secret) = file.get(INLINE_SECRET) {
            let mistake = secret.error("the client's secret does not go in this file").without_excerpt();
            return Err(mistake.hint("put it in a file of its own, and name that as oidc-client-secret-file"));
        }
        // A flag becomes a value with a place, so that both are read and refused in the same way.
        let setting = |key: &str, flag: Option<String>| match flag {
            Some(text) => {
                Some(Node::from_json_at(&text.as_str().into(), &Source::new(format!("--{key}"), &text).line(1)))
            }
            None => file.get(key).cloned(),
        };
        let issuer = setting("oidc-issuer", flags.oidc_issuer);
        let client_id = setting("oidc-client-id", flags.oidc_client_id);
        let secret_file = setting("oidc-client-secret-file", flags.oidc_client_secret_file);
        let console_url = setting("oidc-console-url", flags.oidc_console_url);
        let scopes = setting("oidc-scopes", flags.oidc_scopes);
        let name_claim = setting("oidc-name-claim", flags.oidc_name_claim);
        let groups_claim = setting("oidc-groups-claim", flags.oidc_groups_claim);
        let ca_file = setting("oidc-ca-file", flags.oidc_ca_file);
        let life = setting("oidc-sign-in-life", flags.oidc_sign_in_life);
        let groups = match flags.oidc_groups {
            Some(text) => Some(yaml::parse(&Source::new("--oidc-groups", text))?),
            None => file.get("oidc-groups").cloned(),
        };

        let needed = [&issuer, &client_id, &secret_file, &console_url, &groups];
        let optional = [&scopes, &name_claim, &groups_claim, &ca_file, &life];
        let Some(first) = needed.into_iter().chain(optional).flatten().next().cloned() else { return Ok(None) };
        let require = |node: Option<Node>, key: &str, example: &str| {
            let mistake = || first.error(format!("signing in through a provider also needs {key}"));
            node.ok_or_else(|| mistake().hint(format!("add it to server.yaml, like `{key}: {example}`")))
        };
        Ok(Some(Self {
            issuer: require(issuer, "oidc-issuer", "https://id.example")?.read(read_issuer)?,
            client_id: require(client_id, "oidc-client-id", "fleetd")?.read(not_empty)?,
            client_secret: require(secret_file, "oidc-client-secret-file", "/etc/fleetd/oidc-secret")?
                .read(read_secret)?,
            console_url: require(console_url, "oidc-console-url", "https://fleet.example:7451")?.read(read_origin)?,
            groups: Groups::read(&require(groups, "oidc-groups", "{ops: operator}")?)?,
            scopes: scopes.as_ref().map(read_scopes).transpose()?,
            name_claim: name_claim.map(|claim| claim.read(not_empty)).transpose()?,
            groups_claim: groups_claim.map_or(Ok("groups".into()), |claim| claim.read(not_empty))?,
            authorities: ca_file.map(|path| path.read(read_authorities)).transpose()?,
            sign_in_life: life.map_or(Ok(limits::SESSION_LIFE), |life| life.read(read_life))?,
        }))
    }
}

pub(super) fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Whether nobody on the network can read or change what is sent there.
pub(super) fn is_private(url: &Url) -> bool {
    url.scheme() == "https" || (url.scheme() == "http" && is_loopback(url))
}

fn has_extras(url: &Url) -> bool {
    url.query().is_some() || url.fragment().is_some() || !url.username().is_empty() || url.password().is_some()
}

fn read_issuer(text: &str) -> Result<IssuerUrl, Problem> {
    if let Some((issuer, _)) = text.split_once("/.well-known/") {
        return Err(Problem::new("this is the address of the provider's description").next(format!("write {issuer}")));
    }
    let issuer = IssuerUrl::new(text.into()).ok().filter(|it| is_private(it.url()) && !has_extras(it.url()));
    issuer.ok_or_else(|| {
        Problem::new("the issuer must be an HTTPS address with no query").next("write it like https://id.example")
    })
}

fn read_origin(text: &str) -> Result<String, Problem> {
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "https" && url.path() == "/" && !has_extras(url));
    url.map(|url| url.origin().ascii_serialization()).ok_or_else(|| {
        Problem::new("the console's address must be HTTPS, with no path")
            .next("write it like https://fleet.example:7451")
    })
}

fn not_empty(text: &str) -> Result<String, Problem> {
    if text.is_empty() {
        return Err(Problem::new("this is empty").next("give it a value"));
    }
    Ok(text.into())
}

/// A list, or words with spaces or commas between them.
fn read_scopes(node: &Node) -> Result<Vec<String>, Diagnostic> {
    let items = node.items().iter().map(Node::text).collect::<Result<Vec<&str>, _>>()?;
    let words = items.into_iter().flat_map(|item| item.split([' ', ',']));
    Ok(words.filter(|word| !word.is_empty() && *word != "openid").map(String::from).collect())
}

fn read_text_file(path: &str) -> Result<String, Problem> {
    let bytes = fs::read_limited(Path::new(path), limits::TEXT)
        .map_err(|error| Problem::new(error.to_string()).next("check the path, and that the server may read it"))?;
    text::decode(&bytes).map_err(|_| Problem::new(format!("{path} is not text")).next("save it as UTF-8"))
}

fn read_secret(path: &str) -> Result<Secret, Problem> {
    let text = read_text_file(path)?;
    if text.trim().lines().count() != 1 {
        return Err(Problem::new(format!("{path} does not hold one line")).next("put only the client's secret in it"));
    }
    Ok(Secret::new(text.trim()))
}

fn read_authorities(path: &str) -> Result<Vec<Certificate>, Problem> {
    let all = Certificate::from_pem_bundle(read_text_file(path)?.as_bytes()).ok().filter(|all| !all.is_empty());
    all.ok_or_else(|| Problem::new(format!("{path} holds no certificate")).next("give it in PEM"))
}

fn read_life(text: &str) -> Result<Duration, Problem> {
    let life = parse_duration(text)?;
    if life.as_secs() == 0 || life > limits::SESSION_LIFE {
        let most = show_duration(limits::SESSION_LIFE);
        return Err(Problem::new(format!("a sign-in lasts from 1s to {most}")).next("write it like 8h"));
    }
    Ok(life)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = "oidc-issuer: https://id.example/main/\noidc-client-id: fleetd\n\
        oidc-client-secret-file: SECRET\noidc-console-url: https://Fleet.example:443/\noidc-groups: {ops: admin}\n";

    fn load(flags: OidcFlags, text: &str) -> Result<Option<OidcSettings>, Diagnostic> {
        let secret = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&secret, "\u{feff}hunter2\r\n").unwrap();
        let source = Source::new("server.yaml", text.replace("SECRET", &secret.path().to_string_lossy()));
        OidcSettings::load(flags, &yaml::parse_settings(&source)?.settings(OIDC_SETTINGS)?)
    }

    #[test]
    fn settings_are_read_as_people_save_them_and_a_flag_wins() {
        assert!(load(OidcFlags::default(), "").unwrap().is_none());
        let flags = OidcFlags {
            oidc_groups: Some("qa: viewer".into()),
            oidc_scopes: Some("openid email, roles".into()),
            ..OidcFlags::default()
        };
        let settings = load(flags, GOOD).unwrap().unwrap();
        assert_eq!(settings.client_secret.expose(), "hunter2");
        assert_eq!(settings.issuer.as_str(), "https://id.example/main/");
        assert_eq!(settings.console_url, "https://fleet.example");
        assert_eq!(settings.scopes.unwrap(), ["email", "roles"]);
        assert!(settings.groups.has("qa") && !settings.groups.has("ops"));
    }

    #[test]
    fn a_bad_setting_is_refused_with_its_cause_and_its_place() {
        for (from, to, cause) in [
            ("https://id", "http://id", "must be an HTTPS address"),
            ("main/", "main/.well-known/openid-configuration", "write https://id.example/main"),
            ("443/", "443/console", "with no path"),
            ("oidc-client-id: fleetd", "", "also needs oidc-client-id"),
            ("SECRET", "SECRET.missing", "check the path"),
            ("-file: SECRET", ": hunter2", "a file of its own"),
            ("oidc-groups", "oidc-ca-file: SECRET\noidc-groups", "holds no certificate"),
            ("oidc-groups", "oidc-sign-in-life: 30d\noidc-groups", "from 1s to 12h"),
        ] {
            let said = load(OidcFlags::default(), &GOOD.replace(from, to)).unwrap_err().to_string();
            assert!(said.contains(cause) && said.contains("server.yaml:") && !said.contains("hunter2"), "{said}");
        }
        let flags = OidcFlags { oidc_issuer: Some("id.example".into()), ..OidcFlags::default() };
        assert!(load(flags, GOOD).unwrap_err().to_string().contains("--oidc-issuer"));
    }
}
