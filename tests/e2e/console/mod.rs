//! What the console's pages say, read over HTTPS. How they look in a browser is tested in the lab.

mod jobs;
mod problems;
mod searches;

use crate::harness::https::{ConsoleLogin, Web};
use crate::harness::{TestFleet, wait_for};

/// Someone who has signed in.
struct Reader {
    web: Web,
    url: String,
    login: ConsoleLogin,
}

impl Reader {
    fn new(fleet: &TestFleet, role: &str) -> Self {
        let web = Web::new();
        let login = web.sign_in(fleet, &fleet.api_token(role, role)).unwrap();
        Self { web, url: fleet.url(), login }
    }

    #[track_caller]
    fn html(&self, path: &str) -> String {
        let answer = self.web.page(&format!("{}{path}", self.url), &self.login);
        assert_eq!(answer.status, 200, "{path}: {answer:?}");
        answer.body
    }

    /// Waits until the page's text has all of these.
    #[track_caller]
    fn sees(&self, path: &str, parts: &[&str]) -> String {
        let has_all = |text: &String| parts.iter().all(|part| text.contains(part));
        wait_for(&format!("{path} shows {parts:?}"), || text_of(&self.html(path)), has_all)
    }

    /// Where the first link with this text leads.
    #[track_caller]
    fn link(&self, path: &str, text: &str) -> String {
        let html = self.html(path);
        let (before, _) = html.split_once(&format!(">{text}<")).unwrap_or_else(|| panic!("no `{text}` in {html}"));
        unescaped(before.rsplit_once("href=\"").unwrap().1.split('"').next().unwrap())
    }

    /// What follows the prefix in the ids of the page's rows.
    fn rows(&self, path: &str, prefix: &str) -> Vec<String> {
        let html = self.html(path);
        html.split(&format!("<tr id=\"{prefix}-")).skip(1).map(|rest| rest.split('"').next().unwrap().into()).collect()
    }
}

/// Without its tags, and with one space between any two words.
fn text_of(html: &str) -> String {
    let mut text = String::new();
    for (tag, after) in html.split('<').filter_map(|piece| piece.split_once('>')) {
        let name = tag.trim_start_matches('/').split(' ').next().unwrap();
        text += if ["a", "code", "time"].contains(&name) { "" } else { " " };
        text += after;
    }
    unescaped(&Vec::from_iter(text.split_whitespace()).join(" "))
}

fn unescaped(html: &str) -> String {
    html.replace("&lt;", "<").replace("&gt;", ">").replace("&quot;", "\"").replace("&amp;", "&")
}

fn searching(path: &str, words: &str) -> String {
    format!("{path}?q={}", words.replace(' ', "+").replace('"', "%22"))
}
