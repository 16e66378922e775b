//! A client that takes any certificate, and follows no redirect.

use std::time::Duration;

use fleetd_shared::digest::Digest;
use reqwest::redirect::Policy;
use tokio::runtime::Runtime;

use super::TestFleet;
use super::http::Answer;

pub struct Web {
    runtime: Runtime,
    http: reqwest::Client,
}

/// What a browser holds once it has signed in to the console.
pub struct ConsoleLogin {
    pub cookie: String,
    pub csrf: String,
}

impl Web {
    pub fn new() -> Self {
        fleetd_shared::tls::install_provider();
        let http = reqwest::Client::builder().no_proxy().tls_danger_accept_invalid_certs(true).redirect(Policy::none());
        let http = http.timeout(Duration::from_secs(90)).pool_max_idle_per_host(0).build().unwrap();
        Self { runtime: tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(), http }
    }

    pub fn send(&self, method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Answer {
        let request = self.http.request(method.parse().unwrap(), url).body(body.to_owned());
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        self.runtime.block_on(async {
            let Ok(response) = request.send().await else { return Answer::default() };
            let head = response
                .headers()
                .iter()
                .map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap()))
                .collect();
            Answer { status: response.status().as_u16(), head, body: response.text().await.unwrap() }
        })
    }

    /// As the console's own page would.
    pub fn submit(&self, url: &str, cookie: &str, form: &str) -> Answer {
        let headers = [
            ("content-type", "application/x-www-form-urlencoded"),
            ("sec-fetch-site", "same-origin"),
            ("cookie", cookie),
        ];
        self.send("POST", url, &headers, form)
    }

    pub fn page(&self, url: &str, login: &ConsoleLogin) -> Answer {
        self.send("GET", url, &[("cookie", &login.cookie)], "")
    }

    pub fn sign_in(&self, fleet: &TestFleet, token: &str) -> Option<ConsoleLogin> {
        let between =
            |text: &str, start: &str, end: char| Some(text.split_once(start)?.1.split_once(end)?.0.to_owned());
        let answer = self.submit(&format!("{}/sign-in", fleet.url()), "", &format!("token={token}"));
        let cookie = between(&answer.head, "set-cookie: ", ';')?;
        // No page gives a viewer this value, and only their role may stand in their way.
        let csrf = Digest::of(format!("csrf {}", cookie.split_once('=')?.1)).to_string();
        Some(ConsoleLogin { cookie, csrf })
    }
}
