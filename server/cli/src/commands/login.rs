//! `fleetd login` and `logout`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use fleetd_daemon::api::{Info, is_sign_in, routes};
use fleetd_shared::identity::Fingerprint;
use fleetd_shared::{fs, limits};
use reqwest::tls::TlsInfo;
use reqwest::{Certificate, ClientBuilder, Response};

use crate::client::choice::running_here;
use crate::client::{Client, root_cause};
use crate::dev_fleet::DevFleet;
use crate::exit::bad_input;
use crate::login::{Login, Logins, Trust, origin};
use crate::output::progress;
use crate::sign_in::{self, Method, Proof};
use crate::{Context, terminal};

const PROBE_TIME: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
#[command(after_help = "A token is typed at a prompt, or piped in.")]
pub struct Args {
    /// The server, like fleet.example or https://fleet.example:7451 [default: that of --server, else of the last login]
    url: Option<String>,
    /// How to log in; without it, a terminal offers the server's provider, and a pipe holds a token
    #[arg(long, value_enum, value_name = "METHOD")]
    with: Option<Method>,
    /// Pin this key, which `fleetd info` on the server shows as "https key"
    #[arg(long, value_name = "FINGERPRINT")]
    fingerprint: Option<Fingerprint>,
    /// Trust the certificates that this authority signs
    #[arg(long, value_name = "FILE", conflicts_with = "fingerprint")]
    ca_file: Option<PathBuf>,
}

pub async fn login(context: &Context, args: Args) -> Result<()> {
    let logins = Logins::load()?;
    let named = context.server.as_ref().and_then(|server| server.to_str()).filter(|server| server.contains(':'));
    let url = args.url.as_deref().or(named).or(logins.last.as_deref());
    let origin = origin(url.ok_or_else(|| bad_input("name the server, like `fleetd login fleet.example`"))?)?;
    let trust = match (args.fingerprint, args.ca_file) {
        (Some(key), _) => Trust::Key(key),
        (_, Some(path)) => {
            let bytes = fs::read_limited(&path, limits::TEXT).map_err(|error| bad_input(error.to_string()))?;
            let has_one = |pem: &String| Certificate::from_pem_bundle(pem.as_bytes()).is_ok_and(|all| !all.is_empty());
            let pem = fleetd_shared::text::decode(&bytes).ok().filter(has_one);
            Trust::Authority(
                pem.ok_or_else(|| bad_input(format!("{} holds no certificate; give it in PEM", path.display())))?,
            )
        }
        (None, None) => find_trust(&origin, logins.servers.get(&origin).map(|earlier| earlier.trust.clone())).await?,
    };
    let (token, person) = match sign_in::prove(&origin, &trust, args.with).await? {
        Proof::Token(token) => (token, None),
        Proof::Person(signed_in) => (signed_in.secret, Some(signed_in.caller)),
    };
    let login = Login { token, trust };
    if !login.token.expose().trim().chars().all(|c| c.is_ascii_graphic()) {
        return Err(bad_input("that is not a token; give only what `fleetd token create` printed"));
    }
    let (caller, temporary) = match person {
        Some(caller) => (caller, false),
        None => {
            let Info { caller, temporary, .. } =
                Client::over_https(origin.clone(), login.clone())?.call(routes::INFO, ()).await?;
            (caller, temporary)
        }
    };
    if let Some(replaced) = logins.servers.get(&origin).filter(|it| it.token.digest() != login.token.digest()) {
        // If this fails, it still expires.
        let _ = sign_in::end(&origin, replaced.clone()).await;
    }
    DevFleet::note_login(&origin, temporary)?;
    Logins::update(|logins| {
        logins.servers.insert(origin.clone(), login);
        logins.last = Some(origin.clone());
    })?;
    context.out.print(&caller, |caller| {
        format!("Logged in to {origin} as {}, with the role {}.", caller.name, caller.role_text())
    });
    if !temporary && running_here().next().is_some() {
        progress(&format!("note: a server runs here too, and commands go to it unless FLEETD_SERVER is {origin}"));
    }
    Ok(())
}

/// Nothing secret is sent until the server is known.
async fn find_trust(origin: &str, earlier: Option<Trust>) -> Result<Trust> {
    let probe = async |http: ClientBuilder| -> reqwest::Result<Response> {
        http.build()?.get(format!("{origin}{}", routes::HEALTH.path)).timeout(PROBE_TIME).send().await
    };
    let answer = probe(Client::builder().tls_danger_accept_invalid_certs(true).tls_info(true)).await;
    let answer = answer.map_err(|error| {
        anyhow!("cannot reach {origin}: {}; check the address, and that it is the HTTPS port", root_cause(&error))
    })?;
    for trust in earlier.iter().cloned().chain([Trust::SystemRoots]) {
        if probe(trust.configure(Client::builder())?).await.is_ok() {
            return Ok(trust);
        }
    }
    let certificate =
        answer.extensions().get().and_then(TlsInfo::peer_certificate).context("the server showed no certificate")?;
    let key = Fingerprint::of_certificate(&certificate.into())?;
    let news = if earlier.is_some() { "has CHANGED since you last logged in, to" } else { "is" };
    let shown = format!("key {news} {key}; compare that with \"https key\" in `fleetd info` on the server");
    if !terminal::is_interactive() {
        return Err(bad_input(format!("the server's {shown}, and pass it with --fingerprint")));
    }
    progress(&format!("The server's {shown}."));
    terminal::confirm("Trust it?", false).map(|()| Trust::Key(key))
}

pub async fn logout(url: Option<String>) -> Result<()> {
    let logins = Logins::load()?;
    let origin =
        url.as_deref().map(origin).transpose()?.or(logins.last.clone()).filter(|it| logins.servers.contains_key(it));
    let Some(origin) = origin else {
        let known = Vec::from_iter(logins.servers.into_keys()).join(", ");
        return Err(bad_input(if known.is_empty() {
            "you are not logged in".into()
        } else {
            format!("name one of your logins: {known}")
        }));
    };
    Logins::update(|logins| {
        logins.servers.remove(&origin);
        logins.last.take_if(|last| *last == origin);
    })?;
    let login = &logins.servers[&origin];
    if !is_sign_in(&login.token) {
        progress(&format!("Logged out of {origin}. The token works until `fleetd token revoke` ends it."));
        return Ok(());
    }
    sign_in::end(&origin, login.clone()).await.map_err(|error| {
        anyhow!("your sign-in is forgotten here, but lasts until it expires or `fleetd sign-ins end` ends it: {error}")
    })?;
    progress(&format!("Logged out of {origin}, and the sign-in has ended."));
    Ok(())
}
