//! Headless Chromium, driven over WebDriver.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::https::Web;
use crate::harness::{Process, TestFleet, next_port, wait_for, write};

pub const ENTER: &str = "\u{e007}";
pub const TAB: &str = "\u{e004}";
pub const DOWN: &str = "\u{e015}";

pub struct Browser {
    web: Web,
    session: String,
    _driver: Process,
}

impl Browser {
    pub fn start(fleet: &TestFleet) -> Self {
        let (web, port) = (Web::new(), next_port());
        let driver =
            Process::start(Command::new("chromedriver").arg(format!("--port={port}")), fleet.path("chromedriver.log"));
        driver.wait_to_say("started successfully");
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --disable-dev-shm-usage --hide-scrollbars";
        let mut flags: Vec<String> = flags.split_whitespace().map(String::from).collect();
        flags.push(format!("--user-data-dir={}", fleet.place("chromium")));
        flags.extend(nix::unistd::geteuid().is_root().then(|| "--no-sandbox".into()));
        let wanted = json!({"acceptInsecureCerts": true, "goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "ALL"}});
        let mut browser = Self { web, session: format!("http://127.0.0.1:{port}/session"), _driver: driver };
        let made = browser.command("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session += &format!("/{}", made["sessionId"].as_str().unwrap());
        browser.resize(1280, 800);
        browser
    }

    fn attempt(&self, path: &str, body: Value) -> Result<Value, String> {
        let answer = self.web.send("POST", &format!("{}{path}", self.session), &[], &body.to_string());
        if answer.status == 200 {
            Ok(serde_json::from_str::<Value>(&answer.body).unwrap()["value"].take())
        } else {
            Err(answer.body)
        }
    }

    #[track_caller]
    fn command(&self, path: &str, body: Value) -> Value {
        self.attempt(path, body).unwrap()
    }

    fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.command("/goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    pub fn resize(&self, width: u32, height: u32) {
        self.devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false}),
        );
    }

    pub fn prefer(&self, scheme: &str) {
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
    }

    /// The page's own scripts. `eval` works either way.
    pub fn allow_scripts(&self, allowed: bool) {
        self.devtools("Emulation.setScriptExecutionDisabled", json!({"value": !allowed}));
    }

    pub fn go(&self, url: &str) {
        self.command("/url", json!({"url": url}));
    }

    /// `null` while a page is being replaced.
    pub fn eval(&self, expression: &str) -> Value {
        self.attempt("/execute/sync", json!({"script": format!("return {expression}"), "args": []})).unwrap_or_default()
    }

    /// Waits until the page's text has this.
    #[track_caller]
    pub fn shows(&self, text: &str) -> String {
        let look = || self.eval("document.body.innerText").as_str().unwrap_or_default().to_owned();
        wait_for(&format!("the page shows `{text}`"), look, |seen| seen.contains(text))
    }

    pub fn click(&self, selector: &str) {
        let click = || {
            let found = self.attempt("/element", json!({"using": "css selector", "value": selector}))?;
            let element = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
            self.attempt(&format!("/element/{element}/click"), json!({}))
        };
        wait_for(&format!("{selector} is clicked"), click, Result::is_ok).unwrap();
    }

    /// Both clicks go to one point, whatever is there by the second.
    pub fn double_click(&self, selector: &str) {
        let element = self.command("/element", json!({"using": "css selector", "value": selector}));
        let [down, up] = ["pointerDown", "pointerUp"].map(|kind| json!({"type": kind, "button": 0}));
        let moves = json!([{"type": "pointerMove", "origin": element, "x": 0, "y": 0}, down, up, {"type": "pause", "duration": 250}, down, up]);
        self.command("/actions", json!({"actions": [{"type": "pointer", "id": "mouse", "actions": moves}]}));
    }

    /// To whatever has the focus.
    pub fn press(&self, keys: &str) {
        let strokes: Vec<Value> =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}))).collect();
        self.command("/actions", json!({"actions": [{"type": "key", "id": "keyboard", "actions": strokes}]}));
    }

    pub fn fill(&self, selector: &str, text: &str) {
        self.click(selector);
        self.eval("document.activeElement.select()");
        self.press(text);
    }

    /// What scripts threw and what the content security policy blocked, since the last call.
    pub fn complaints(&self) -> Vec<Value> {
        let entries = self.command("/se/log", json!({"type": "browser"}));
        entries
            .as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["level"] == "SEVERE" && entry["source"] != "network")
            .cloned()
            .collect()
    }

    /// Only if `FLEETD_SCREENSHOTS` names a folder.
    pub fn screenshot(&self, name: &str) {
        let Some(folder) = std::env::var_os("FLEETD_SCREENSHOTS") else { return };
        let picture = self.devtools("Page.captureScreenshot", json!({}))["data"].take();
        write(
            &std::path::Path::new(&folder).join(format!("{name}.png")),
            BASE64_STANDARD.decode(picture.as_str().unwrap()).unwrap(),
        );
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.web.send("DELETE", &self.session, &[], "");
    }
}
