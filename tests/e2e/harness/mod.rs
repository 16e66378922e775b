//! A server, a fleet directory and agents for one test.

pub mod git;
pub mod guest_folders;
pub mod http;
pub mod https;
pub mod mail;
pub mod measure;
pub mod relay;
pub mod site;
pub mod swarm;
pub mod terminal;
pub mod webhook;

use std::fmt::Debug;
use std::fs::{self, File};
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

pub const FLEETD: &str = env!("CARGO_BIN_EXE_fleetd");
const FLEETD_KEY: &str = env!("CARGO_BIN_EXE_fleetd-key");
const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `look` gives what `is_done` wants, and returns that.
pub fn wait_within<T: Debug>(
    patience: Duration,
    what: &str,
    mut look: impl FnMut() -> T,
    is_done: impl Fn(&T) -> bool,
) -> T {
    let started = Instant::now();
    loop {
        let seen = look();
        if is_done(&seen) {
            return seen;
        }
        assert!(started.elapsed() < patience, "gave up waiting until {what}; last seen: {seen:#?}");
        std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_secs(1)));
    }
}

pub fn wait_for<T: Debug>(what: &str, look: impl FnMut() -> T, is_done: impl Fn(&T) -> bool) -> T {
    wait_within(PATIENCE, what, look, is_done)
}

/// Below the ports that the kernel hands out, so that no other socket gets one while its server restarts.
/// The port after it is for HTTPS.
pub fn next_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let number = std::process::id().wrapping_mul(1000).wrapping_add(TAKEN.fetch_add(2, Ordering::Relaxed));
    10_000 + (number % 20_000) as u16
}

pub fn write(path: &Path, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

pub fn write_program(path: &Path, script: &str) {
    write(path, format!("#!/bin/sh\n{script}\n"));
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
}

pub fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// A shell command that waits until a file of this name exists, for a minute at most.
pub fn until(file: &str) -> String {
    format!("for _ in $(seq 3000); do [ -e {file} ] && break; sleep 0.02; done")
}

/// A child whose output goes to a file, and that is killed when this is dropped.
pub struct Process {
    pub child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command, log: PathBuf) -> Self {
        fs::create_dir_all(log.parent().unwrap()).unwrap();
        let file = File::options().create(true).append(true).open(&log).unwrap();
        Self {
            child: command.stdin(Stdio::piped()).stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap(),
            log,
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    pub fn wait_to_say(&self, text: &str) -> String {
        wait_for(&format!("it says `{text}`"), || self.log(), |log| log.contains(text))
    }

    pub fn wait_within(&mut self, patience: Duration) -> Option<i32> {
        wait_within(
            patience,
            "it ends",
            || (self.child.try_wait().unwrap(), read(&self.log)),
            |(status, _)| status.is_some(),
        )
        .0?
        .code()
    }

    pub fn wait(&mut self) -> Option<i32> {
        self.wait_within(PATIENCE)
    }

    pub fn terminate(&mut self) -> Option<i32> {
        if self.child.try_wait().unwrap().is_none() {
            nix::sys::signal::kill(
                nix::unistd::Pid::from_raw(self.child.id().cast_signed()),
                nix::sys::signal::SIGTERM,
            )
            .unwrap();
        }
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("--- {}\n{}", self.log.display(), lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command, input: &str) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    /// Like `says`, however far apart the columns stand.
    #[track_caller]
    pub fn has_row(self, text: &str) -> Self {
        let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
        let is_there = self.stdout.lines().chain(self.stderr.lines()).any(|line| words(line).contains(text));
        assert!(is_there, "no `{text}` in:\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no `{text}` in:\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(
            !self.stdout.contains(text) && !self.stderr.contains(text),
            "`{text}` in:\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}

/// An agent process whose `/` is a folder.
pub struct Agent {
    pub process: Process,
    pub root: PathBuf,
}

impl Agent {
    /// With no settings, it boots again as it was.
    pub fn start(root: PathBuf, settings: Option<Value>) -> Self {
        Self::with_programs(root, settings, None)
    }

    /// Its commands find those in `programs` first.
    pub fn with_programs(root: PathBuf, settings: Option<Value>, programs: Option<&Path>) -> Self {
        if let Some(mut settings) = settings {
            settings["data-dir"] = json!(root.join("var/lib/fleetd-agent"));
            write(&root.join("etc/fleetd/agent.yaml"), settings.to_string());
        }
        let mut command = Command::new(FLEETD);
        command
            .envs(programs.map(|folder| ("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()))));
        Self { process: Process::start(command.arg("local-machine").arg(&root), root.with_extension("log")), root }
    }

    pub fn reboot(self) -> Self {
        let Self { process, root } = self;
        drop(process);
        Self::start(root, None)
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    pub fn read(&self, path: &str) -> String {
        read(&self.path(path))
    }
}

pub struct TestFleet {
    pub server: Option<Process>,
    pub address: SocketAddr,
    pub key: String,
    /// A command that the server is started through.
    pub launcher: Vec<String>,
    /// The `fleetd` that is the server and the CLI.
    pub program: String,
    folder: TempDir,
}

impl TestFleet {
    pub fn start() -> Self {
        Self::start_on("127.0.0.1:0".parse().unwrap())
    }

    pub fn start_on(address: SocketAddr) -> Self {
        Self::start_after(|fleet| fleet.address = address)
    }

    /// `prepare` can write the server's settings and fill its data folder.
    pub fn start_after(prepare: impl FnOnce(&mut Self)) -> Self {
        let mut fleet = Self::offline();
        write(&fleet.path("agents/fleetd-agent"), "stands for the agent");
        prepare(&mut fleet);
        fleet.start_server();
        fleet
    }

    /// Only the fleet directory.
    pub fn offline() -> Self {
        let fleet = Self {
            server: None,
            address: ([127, 0, 0, 1], 0).into(),
            key: String::new(),
            launcher: Vec::new(),
            program: FLEETD.into(),
            folder: tempfile::tempdir().unwrap(),
        };
        fleet.write("fleet.yaml", "fleet: {name: test}\n");
        write(&fleet.path("server.yaml"), "");
        fleet
    }

    /// If its port is taken, a first start takes another, and a restart tries again.
    pub fn start_server(&mut self) {
        let is_first = self.address.port() == 0;
        let ask = || {
            if self.server.as_mut().is_none_or(|server| server.child.try_wait().unwrap().is_some()) {
                self.address.set_port(if is_first { next_port() } else { self.address.port() });
                self.server = Some(self.server_process());
            }
            self.run(&["info", "--out", "json"])
        };
        let info = wait_for("the server answers", ask, |ran| ran.code == Some(0)).json();
        self.key = info["key"].as_str().unwrap().into();
    }

    /// Starts a server that has run before, or gives its last words.
    pub fn try_start_server(&mut self) -> Result<(), String> {
        self.server = None;
        write(&self.path("server.log"), "");
        let mut server = self.server_process();
        let look = || (server.child.try_wait().unwrap(), server.log());
        match wait_for("it starts or ends", look, |(status, log)| status.is_some() || log.contains("listening on")) {
            (None, _) => self.server = Some(server),
            (Some(status), log) => {
                assert_eq!(status.code(), Some(1), "{log}");
                return Err(log);
            }
        }
        Ok(())
    }

    fn server_process(&self) -> Process {
        let mut command = Command::new("env");
        command
            .args(&self.launcher)
            .args([&self.program, "server", "--listen", &self.address.to_string()])
            .env_remove("FLEETD_STORE");
        for (flag, path) in
            [("--config", "server.yaml"), ("--data-dir", "data"), ("--socket", "socket"), ("--agent-dir", "agents")]
        {
            command.arg(flag).arg(self.path(path));
        }
        // A test can put a program of its own in the server's way.
        command.env("PATH", format!("{}:{}", self.path("bin").display(), std::env::var("PATH").unwrap_or_default()));
        Process::start(&mut command, self.path("server.log"))
    }

    /// `kill -9`, then a start on the same port.
    pub fn crash_server(&mut self) {
        self.server = None;
        self.start_server();
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    pub fn server_id(&self) -> u32 {
        self.server.as_ref().unwrap().child.id()
    }

    /// A path, as an argument.
    pub fn place(&self, path: &str) -> String {
        self.path(path).display().to_string()
    }

    /// Writes a file of the fleet directory.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        write(&self.path("fleet").join(path), content);
    }

    pub fn copy_example(&self, name: &str) {
        let example = format!("{}/../../examples/{name}/.", env!("CARGO_MANIFEST_DIR"));
        Ran::of(&mut self.command("cp", &["-r", &example, "."]), "").exits(0);
    }

    pub fn edit(&self, path: &str, from: &str, to: &str) {
        let text = read(&self.path("fleet").join(path));
        assert!(text.contains(from), "no `{from}` in {path}");
        self.write(path, text.replace(from, to));
    }

    /// Gives every machine these states.
    pub fn write_states(&self, text: &str) {
        self.write("states/top.sls", "base: {'*': [main]}");
        self.write("states/main.sls", text);
    }

    pub fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir(self.path("fleet"))
            .env("FLEETD_SERVER", self.path("socket"))
            .env_remove("FLEETD_DIR")
            .env_remove("SUDO_USER");
        command.env("XDG_STATE_HOME", self.path("state")).env("XDG_RUNTIME_DIR", self.folder.path());
        command.env("XDG_CONFIG_HOME", self.path("config")).env_remove("FLEETD_STORE");
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of(&mut self.command(&self.program, arguments), "")
    }

    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> Ran {
        self.run(arguments).exits(0)
    }

    pub fn json(&self, arguments: &[&str]) -> Value {
        self.run(&[arguments, &["--out=json"]].concat()).json()
    }

    #[track_caller]
    pub fn apply(&self) -> Ran {
        self.ok(&["apply", "-y", "--timeout", "80s"])
    }

    pub fn in_background(&self, arguments: &[&str]) -> Process {
        let log = tempfile::NamedTempFile::with_prefix_in(arguments[0], self.folder.path()).unwrap().keep().unwrap().1;
        Process::start(&mut self.command(&self.program, arguments), log)
    }

    /// `fleetd dev`, and what it suggests. Tests take turns, because two that start at once both find its port free.
    pub fn start_dev(&self) -> (Process, String) {
        let turn = File::open(FLEETD).unwrap();
        turn.lock().unwrap();
        let dev = self.in_background(&["dev"]);
        let said = dev.wait_to_say("Ctrl-C stops everything");
        (dev, said)
    }

    pub fn keys(&self, arguments: &[&str]) -> Ran {
        Ran::of(&mut self.command(FLEETD_KEY, arguments), "")
    }

    pub fn wait_for_key(&self, list: &str, id: &str) {
        let is_listed = |keys: &Value| keys[list].as_array().is_some_and(|ids| ids.contains(&id.into()));
        wait_for(&format!("{id} is in {list}"), || self.keys(&["--out=json"]).json(), is_listed);
    }

    /// A token for the API.
    pub fn api_token(&self, name: &str, role: &str) -> String {
        self.ok(&["token", "create", name, "--role", role]).stdout.trim().into()
    }

    pub fn url(&self) -> String {
        format!("https://{}", SocketAddr::new(self.address.ip(), self.address.port() + 1))
    }

    pub fn piped(&self, arguments: &[&str], input: &str) -> Ran {
        Ran::of(&mut self.command(&self.program, arguments), input)
    }

    pub fn wait_for_ping(&self, target: &str) {
        wait_for(&format!("{target} answers"), || self.run(&["call", target, "test.ping"]), |ran| ran.code == Some(0));
    }

    pub fn set_secret(&self, name: &str, value: &str) {
        self.piped(&["secret", "set", name], value).exits(0);
    }

    pub fn status(&self, id: &str) -> Value {
        self.json(&["status"])
            .as_array()
            .unwrap()
            .iter()
            .find(|machine| machine["id"] == id)
            .cloned()
            .unwrap_or_default()
    }

    pub fn wait_for_stage(&self, id: &str, stage: &str) -> Value {
        wait_for(&format!("{id} is {stage}"), || self.status(id), |status| status["stage"] == stage)
    }

    /// The newest rollout, with its machines.
    pub fn rollout(&self) -> Value {
        let all = wait_for("there is a rollout", || self.json(&["rollout", "list"]), |all| all[0].is_object());
        let newest = all.as_array().unwrap().last().unwrap();
        self.json(&["rollout", "show", &newest["id"].to_string()])
    }

    /// A machine's own history, the oldest first.
    pub fn jobs_of(&self, id: &str, cause: &str) -> Vec<Value> {
        let listed = self.ok(&["jobs", "list", "--machine", id, "--cause", cause, "--out=json"]).json();
        listed.as_array().unwrap().clone()
    }

    pub fn agent_settings(&self, id: &str, token: Option<&Value>) -> Value {
        json!({"id": id, "server": self.address, "server-key": self.key, "token": token})
    }

    /// An agent with a new key, in a folder of that name.
    pub fn agent(&self, folder: &str, settings: Value) -> Agent {
        Agent::start(self.path("machines").join(folder), Some(settings))
    }

    pub fn token_for(&self, id: &str) -> Value {
        self.json(&["join", id])["token"].clone()
    }

    /// An agent that is enrolled and has finished its first run.
    pub fn join(&self, id: &str) -> Agent {
        let agent = self.agent(id, self.agent_settings(id, Some(&self.token_for(id))));
        self.wait_for_stage(id, "ready");
        agent
    }

    /// What Prometheus would be told.
    pub fn targets(&self, query: &str) -> Vec<Value> {
        let answer = http::get(self.address, &format!("/sd{query}"), "");
        assert_eq!(answer.status, 200, "{answer:?}");
        serde_json::from_str(&answer.body).unwrap()
    }

    /// One machine's results, in running order.
    pub fn results(&self, id: &str, arguments: &[&str]) -> Vec<Value> {
        let answer = self.json(&[&["call", id], arguments].concat());
        answer[id].as_object().unwrap_or_else(|| panic!("{answer:#}")).values().cloned().collect()
    }
}

/// One field of each entry of a list.
#[track_caller]
pub fn column(list: &Value, field: &str) -> Value {
    let entries = list.as_array().unwrap_or_else(|| panic!("this is no list: {list:#}"));
    entries.iter().map(|entry| entry[field].clone()).collect()
}

/// Like `a:changed b:failed c:ok d:would`.
pub fn verdicts(results: &[Value]) -> String {
    let verdict = |result: &Value| match result["result"].as_bool() {
        None => "would",
        Some(false) => "failed",
        Some(true) if result["changes"] == json!({}) => "ok",
        Some(true) => "changed",
    };
    results
        .iter()
        .map(|result| format!("{}:{}", result["__id__"].as_str().unwrap(), verdict(result)))
        .collect::<Vec<_>>()
        .join(" ")
}
