//! Signs a person in through their browser. Only the server speaks to the provider.
//!
//! The browser's link holds the digest of a secret that stays here, and the browser ends up with a code. The server
//! gives a sign-in only for the two together.

use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use fleetd_daemon::api::{ProviderInfo, SIGN_IN_PAGE, SignInRequest, SignedIn, code_prefix, is_sign_in, routes};
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::secret::Secret;
use fleetd_shared::units::show_duration;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::client::Client;
use crate::exit::bad_input;
use crate::login::{Login, Trust};
use crate::output::progress;
use crate::terminal;

const SIGN_OUT_TIME: Duration = Duration::from_secs(10);
const LONGEST_REQUEST: u64 = 64 << 10;
const LAST_PAGE: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nCache-Control: no-store\r\n\
                         Connection: close\r\n\r\nYou can close this page, and go back to your terminal.\n";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Method {
    /// Sign in through the provider, in a browser on this machine
    Browser,
    /// The same in a browser anywhere, which shows a code to paste
    Code,
    /// A token, typed at a prompt or piped in
    Token,
}

/// What the user has given to log in with.
pub enum Proof {
    Token(Secret),
    Person(SignedIn),
}

/// Without a method, a pipe holds a token, and a terminal offers the provider if the server has one.
pub async fn prove(origin: &str, trust: &Trust, method: Option<Method>) -> Result<Proof> {
    let read_token = || terminal::read_secret("Token (hidden): ").map(Proof::Token);
    if method == Some(Method::Token) || (method.is_none() && !terminal::is_interactive()) {
        return read_token();
    }
    let client = Client::over_https(origin.into(), Login { token: Secret::new(""), trust: trust.clone() })?;
    let provider = client.call(routes::OIDC_PROVIDER, ()).await;
    let (provider, method) = match method {
        Some(method) => {
            let missing = || bad_input("this server has no provider to sign in through; use a token");
            (provider?.ok_or_else(missing)?, method)
        }
        None => {
            let Ok(Some(provider)) = provider else { return read_token() };
            let prompt = format!("Press Enter to sign in through {}, or paste a token (hidden): ", provider.name);
            let typed = terminal::read_hidden_line(&prompt)?;
            if typed != "\n" {
                return Ok(Proof::Token(Secret::new(typed.trim())));
            }
            (provider, if has_own_browser() { Method::Browser } else { Method::Code })
        }
    };
    sign_in(&client, origin, provider, method).await.map(Proof::Person)
}

async fn sign_in(client: &Client, origin: &str, provider: ProviderInfo, method: Method) -> Result<SignedIn> {
    if provider.console_url != origin {
        return Err(bad_input(format!(
            "people sign in to this server at {0}; run `fleetd login {0}`",
            provider.console_url
        )));
    }
    let verifier = Secret::generate();
    let challenge = verifier.digest();
    let link = format!("{origin}{SIGN_IN_PAGE}?challenge={challenge}");
    let code = if method == Method::Browser {
        code_from_browser(&link, challenge).await?
    } else {
        progress(&format!("Open this link in a browser, and sign in:\n\n  {link}\n"));
        terminal::answer("The code that it shows", "")?
    };
    // A server could send the browser on to another fleet's console, to get the code for that one.
    if !code.starts_with(&code_prefix(origin)) {
        return Err(bad_input(format!("that is not a code from {origin}; run `fleetd login` again")));
    }
    client.call(routes::SIGN_IN, &SignInRequest { code: code.into(), verifier }).await
}

/// Ends a person's sign-in on the server. A token is left as it is.
pub async fn end(origin: &str, login: Login) -> Result<()> {
    let secret = login.token.clone();
    if !is_sign_in(&secret) {
        return Ok(());
    }
    let client = Client::over_https(origin.into(), login)?;
    let answer = timeout(SIGN_OUT_TIME, client.call(routes::SIGN_OUT, &secret)).await;
    answer.map_err(|_| anyhow!("{origin} does not answer"))?
}

/// A browser that is opened over ssh runs on another machine, or on a screen that nobody watches.
fn has_own_browser() -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    !is_set("SSH_CONNECTION") && ["BROWSER", "DISPLAY", "WAYLAND_DISPLAY"].into_iter().any(is_set)
}

async fn code_from_browser(link: &str, challenge: Digest) -> Result<String> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await;
    let listener = listener.context("cannot listen for the browser; run this with `--with code`")?;
    let link = format!("{link}&port={}", listener.local_addr()?.port());
    progress(&format!(
        "Sign in in your browser. If none opens, open this link on this machine:\n\n  {link}\n\n\
         For a browser on another machine, press Ctrl-C and run this with `--with code`."
    ));
    let program = std::env::var_os("BROWSER").filter(|it| !it.is_empty()).unwrap_or("xdg-open".into());
    // The link is on the screen, so a browser that does not start is no error.
    let _ = Command::new(program).arg(&link).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();

    let answer = timeout(limits::SIGN_IN_TIME, wait_for_code(listener, challenge)).await;
    answer.map_err(|_| anyhow!("nobody signed in within {}; run this again", show_duration(limits::SIGN_IN_TIME)))?
}

/// Browsers open connections that they never use, so all are read side by side.
async fn wait_for_code(listener: TcpListener, challenge: Digest) -> Result<String> {
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => connections.push(read_code(accepted?.0, challenge)),
            Some(code) = connections.next() => {
                if let Some(code) = code {
                    return Ok(code);
                }
            }
        }
    }
}

/// The console's page links to `/CHALLENGE/CODE`. Any other request is dropped.
async fn read_code(mut stream: TcpStream, challenge: Digest) -> Option<String> {
    let mut lines = BufReader::new((&mut stream).take(LONGEST_REQUEST)).lines();
    let request = lines.next_line().await.ok()??;
    let (code, _) = request.strip_prefix(&format!("GET /{challenge}/"))?.split_once(' ')?;
    // Closing with headers unread would reset the connection before the browser has the page.
    while !lines.next_line().await.ok()??.is_empty() {}
    let _ = stream.write_all(LAST_PAGE.as_bytes()).await;
    Some(code.into())
}
