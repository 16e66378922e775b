//! Git's own HTTP backend on loopback, and a test's fleet directory as a repository.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Ran, TestFleet, write};

/// Runs git as Ada, without this machine's settings.
#[track_caller]
pub fn git_in(folder: &Path, arguments: &[&str]) -> String {
    let settings =
        ["user.name=Ada", "user.email=ada@example.org", "init.defaultBranch=main", "protocol.file.allow=always"];
    let mut command = Command::new("git");
    command.current_dir(folder).env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
    command.args(settings.iter().flat_map(|setting| ["-c", setting])).args(arguments);
    Ran::of(&mut command, "").exits(0).stdout.trim().into()
}

/// Commits all that is there, and gives the commit's id.
pub fn commit_in(folder: &Path, message: &str) -> String {
    git_in(folder, &["add", "--all"]);
    git_in(folder, &["commit", "--quiet", "--allow-empty", "-m", message]);
    git_in(folder, &["rev-parse", "HEAD"])
}

impl TestFleet {
    #[track_caller]
    pub fn git(&self, arguments: &[&str]) -> String {
        git_in(&self.path("fleet"), arguments)
    }

    pub fn commit(&self, message: &str) -> String {
        commit_in(&self.path("fleet"), message)
    }

    pub fn push(&self, message: &str) -> String {
        let commit = self.commit(message);
        self.git(&["push", "--quiet", "--force", "origin", "main"]);
        commit
    }
}

#[derive(Default)]
pub struct HostState {
    pub is_down: bool,
    /// It sends every request on to this origin.
    pub moved_to: Option<String>,
    pub has_seen_login: bool,
}

/// It serves until the tests end. A repository with `public` in its name needs no token.
pub struct GitHost {
    address: SocketAddr,
    folder: TempDir,
    pub state: Arc<Mutex<HostState>>,
}

impl GitHost {
    pub const TOKEN: &str = "token-of-the-repository";

    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host =
            Self { address: listener.local_addr().unwrap(), folder: TempDir::new().unwrap(), state: Arc::default() };
        let (folder, state) = (host.folder.path().to_owned(), host.state.clone());
        std::thread::spawn(move || listener.incoming().flatten().for_each(|it| drop(serve(it, &folder, &state))));
        host
    }

    pub fn url(&self, repository: &str) -> String {
        format!("http://{}/{repository}", self.address)
    }

    pub fn path(&self, repository: &str) -> PathBuf {
        self.folder.path().join(repository)
    }

    /// Makes a repository here, and `folder` a clone of it.
    pub fn create(&self, repository: &str, folder: &Path) {
        git_in(self.folder.path(), &["init", "--quiet", "--bare", repository]);
        git_in(folder, &["init", "--quiet"]);
        git_in(folder, &["remote", "add", "origin", self.path(repository).to_str().unwrap()]);
    }

    /// A server with the packaged unit's umask, which follows `fleet.git` and fetches only when it is told to.
    pub fn followed_by_server(&self, mut settings: Value) -> TestFleet {
        TestFleet::start_after(|fleet| {
            write(&fleet.path("git-token"), format!("{}\r\n", Self::TOKEN));
            settings["git-url"] = json!(self.url("fleet.git"));
            settings["git-token-file"] = json!(fleet.path("git-token"));
            settings["git-webhook-secret-file"] = json!(fleet.path("git-token"));
            settings["git-every"] = json!("1h");
            write(&fleet.path("server.yaml"), settings.to_string());
            fleet.launcher = ["sh", "-c", r#"umask 077; exec "$@""#, "-"].map(String::from).into();
            self.create("fleet.git", &fleet.path("fleet"));
        })
    }
}

fn serve(mut stream: TcpStream, folder: &Path, state: &Mutex<HostState>) -> std::io::Result<()> {
    let mut reader = BufReader::new(&stream);
    let head: Vec<String> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let Some([method, target, _]) =
        head.first().and_then(|line| <[&str; 3]>::try_from(Vec::from_iter(line.split(' '))).ok())
    else {
        return Ok(());
    };
    let headers: HashMap<String, &str> = head
        .iter()
        .filter_map(|line| line.split_once(": "))
        .map(|(name, value)| (name.to_lowercase(), value))
        .collect();
    let header = |name: &str| headers.get(name).copied().unwrap_or_default();
    let mut body = vec![0; header("content-length").parse().unwrap_or(0)];
    reader.read_exact(&mut body)?;

    let mut state = state.lock().unwrap();
    state.has_seen_login |= headers.contains_key("authorization");
    let login = format!("Basic {}", BASE64_STANDARD.encode(format!("x-access-token:{}", GitHost::TOKEN)));
    let refusal = match &state.moved_to {
        _ if state.is_down => Some("503 Down".into()),
        Some(origin) => Some(format!("302 Moved\r\nLocation: {}{target}", origin.trim_end_matches('/'))),
        None if target.contains("public") || header("authorization") == login => None,
        None => Some("401 Who\r\nWWW-Authenticate: Basic realm=\"git\"".into()),
    };
    if let Some(refusal) = refusal {
        return write!(stream, "HTTP/1.0 {refusal}\r\nContent-Length: 0\r\n\r\n");
    }

    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let mut backend = Command::new("git");
    backend.arg("http-backend").env("GIT_PROJECT_ROOT", folder).env("GIT_HTTP_EXPORT_ALL", "1");
    backend.env("REQUEST_METHOD", method).env("PATH_INFO", path).env("QUERY_STRING", query);
    backend.env("CONTENT_TYPE", header("content-type")).env("HTTP_CONTENT_ENCODING", header("content-encoding"));
    let mut backend =
        backend.env("GIT_PROTOCOL", header("git-protocol")).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    backend.stdin.take().unwrap().write_all(&body)?;
    let answer = backend.wait_with_output()?.stdout;
    let status = if answer.starts_with(b"Status: ") { "404 None" } else { "200 OK" };
    write!(stream, "HTTP/1.0 {status}\r\n")?;
    stream.write_all(&answer)
}
