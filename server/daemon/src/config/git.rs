//! The settings for following a git branch. Nothing in the repository can change them.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::secret::Secret;
use fleetd_shared::units::parse_duration;
use fleetd_shared::yaml::{Fields, Node};
use fleetd_shared::{fs, text};

use super::git_url::{GitUrl, Protocol};
use crate::api::{FollowMode, FollowedBranch};

pub(super) const SETTINGS: &[&str] = &[
    "git-url",
    "git-branch",
    "git-folder",
    "git-mode",
    "git-every",
    "git-var-file",
    "git-user",
    "git-token-file",
    "git-ca-file",
    "git-ssh-key",
    "git-known-hosts",
    "git-webhook-secret-file",
];
const MODES: &[(&str, FollowMode)] = &[("approve", FollowMode::Approve), ("apply", FollowMode::Apply)];
const USUAL_INTERVAL: Duration = Duration::from_secs(60);
const LONGEST_INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// GitHub's apps need this name. Other tokens work with any.
const USUAL_USER: &str = "x-access-token";
const SECRET_SIZE: usize = 16 << 10;

#[derive(Debug, Default, PartialEq, clap::Args)]
pub(super) struct GitFlags {
    /// Follow a branch of this repository, over HTTPS or ssh
    #[arg(long, value_name = "URL")]
    git_url: Option<String>,
    /// The branch to follow [default: main]
    #[arg(long, value_name = "NAME")]
    git_branch: Option<String>,
    /// The fleet directory within the repository [default: its top]
    #[arg(long, value_name = "DIR")]
    git_folder: Option<PathBuf>,
    /// What becomes of a commit that compiles [default: approve]
    #[arg(long, value_name = "MODE")]
    git_mode: Option<FollowMode>,
    /// The time between fetches [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = interval)]
    git_every: Option<Duration>,
    /// Take variables from this file of the fleet directory, or of the server by an absolute path; may be repeated
    #[arg(long, value_name = "FILE")]
    git_var_file: Vec<PathBuf>,
    /// The user name that goes with the token [default: x-access-token]
    #[arg(long, value_name = "NAME")]
    git_user: Option<String>,
    /// Holds the token or password for HTTPS
    #[arg(long, value_name = "FILE")]
    git_token_file: Option<PathBuf>,
    /// The authority of the git host's certificate [default: the system's]
    #[arg(long, value_name = "FILE")]
    git_ca_file: Option<PathBuf>,
    /// The private key for ssh, without a passphrase
    #[arg(long, value_name = "FILE")]
    git_ssh_key: Option<PathBuf>,
    /// Holds the git host's ssh key, as a known_hosts file
    #[arg(long, value_name = "FILE")]
    git_known_hosts: Option<PathBuf>,
    /// Holds the secret of the git host's webhook [default: no webhook]
    #[arg(long, value_name = "FILE")]
    git_webhook_secret_file: Option<PathBuf>,
}

#[derive(Debug, Clone)]
pub struct GitSettings {
    pub url: GitUrl,
    pub branch: String,
    pub folder: PathBuf,
    pub mode: FollowMode,
    pub every: Duration,
    pub var_files: Vec<PathBuf>,
    pub user: String,
    pub token: Option<SecretFile>,
    pub ca_file: Option<PathBuf>,
    pub ssh: Option<SshFiles>,
    pub webhook_secret: Option<SecretFile>,
}

#[derive(Debug, Clone)]
pub struct SshFiles {
    pub key: PathBuf,
    pub known_hosts: PathBuf,
}

/// It is read at each use, so that a new secret needs no restart.
#[derive(Debug, Clone)]
pub struct SecretFile(PathBuf);

impl SecretFile {
    pub fn read(&self) -> Result<Secret, Problem> {
        let bytes =
            fs::read_limited(&self.0, SECRET_SIZE).map_err(|error| fs::at(&self.0, "read", error).to_string())?;
        let text = text::decode(&bytes).unwrap_or_default();
        let secret = text.trim();
        if secret.is_empty() || secret.contains(char::is_control) {
            let cause = format!("{} does not hold one line of text", self.0.display());
            return Err(Problem::new(cause).next("put only the secret in it"));
        }
        Ok(Secret::new(secret))
    }

    fn checked(path: PathBuf) -> Result<Self, Problem> {
        let file = Self(path);
        file.read().map(|_| file)
    }
}

impl GitSettings {
    pub(super) fn load(flags: GitFlags, file: &Fields<'_>) -> Result<Option<Self>, Diagnostic> {
        let given = flags.over(file).map_err(Diagnostic::without_excerpt)?;
        if given == GitFlags::default() {
            return Ok(None);
        }
        Self::checked(given).map(Some).map_err(|problem| Diagnostic::error(problem.to_string()))
    }

    fn checked(given: GitFlags) -> Result<Self, Problem> {
        let url = given.git_url.ok_or(Problem::new("git is set up, but has no repository").next("give git-url"))?;
        let url: GitUrl = url.parse().map_err(|problem| format!("git-url: {problem}"))?;
        if url.protocol == Protocol::Http && !url.is_loopback() {
            let cause = "git-url: over plain HTTP, anyone on the way could change what the machines run";
            return Err(Problem::new(cause).next("use HTTPS or ssh"));
        }
        let ssh = match (given.git_ssh_key, given.git_known_hosts) {
            (Some(key), Some(hosts)) => Some(SshFiles { key: readable(key)?, known_hosts: readable(hosts)? }),
            (None, None) if url.protocol != Protocol::Ssh => None,
            _ => {
                let cause = "git over ssh needs a key of its own, and that of the host";
                return Err(Problem::new(cause).next("give both git-ssh-key and git-known-hosts"));
            }
        };
        Ok(Self {
            url,
            branch: branch(given.git_branch.as_deref().unwrap_or("main"))?,
            folder: folder(&given.git_folder.unwrap_or_default())?,
            mode: given.git_mode.unwrap_or_default(),
            every: given.git_every.unwrap_or(USUAL_INTERVAL),
            var_files: given.git_var_file,
            user: given.git_user.unwrap_or(USUAL_USER.into()),
            token: given.git_token_file.map(SecretFile::checked).transpose()?,
            ca_file: given.git_ca_file.map(readable).transpose()?,
            ssh,
            webhook_secret: given.git_webhook_secret_file.map(SecretFile::checked).transpose()?,
        })
    }

    pub fn shown(&self) -> FollowedBranch {
        FollowedBranch {
            url: self.url.to_string(),
            name: self.branch.clone(),
            folder: self.folder.display().to_string(),
            mode: self.mode,
            every_seconds: self.every.as_secs(),
        }
    }
}

impl GitFlags {
    /// With the file's value for each flag that is not given.
    fn over(self, file: &Fields<'_>) -> Result<Self, Diagnostic> {
        let read_path = |node: &Node| node.text().map(PathBuf::from);
        let (text, path) = (|key| file.optional(key, Node::string), |key| file.optional(key, read_path));
        let var_files = file.list("git-var-file", read_path)?;
        Ok(Self {
            git_url: self.git_url.or(text("git-url")?),
            git_branch: self.git_branch.or(text("git-branch")?),
            git_folder: self.git_folder.or(path("git-folder")?),
            git_mode: self.git_mode.or(file.optional("git-mode", |mode| mode.choice(MODES))?),
            git_every: self.git_every.or(file.optional("git-every", |every| every.read(interval))?),
            git_var_file: if self.git_var_file.is_empty() { var_files } else { self.git_var_file },
            git_user: self.git_user.or(text("git-user")?),
            git_token_file: self.git_token_file.or(path("git-token-file")?),
            git_ca_file: self.git_ca_file.or(path("git-ca-file")?),
            git_ssh_key: self.git_ssh_key.or(path("git-ssh-key")?),
            git_known_hosts: self.git_known_hosts.or(path("git-known-hosts")?),
            git_webhook_secret_file: self.git_webhook_secret_file.or(path("git-webhook-secret-file")?),
        })
    }
}

fn interval(text: &str) -> Result<Duration, Problem> {
    let is_allowed = |every: &Duration| (Duration::from_secs(1)..=LONGEST_INTERVAL).contains(every);
    let refusal = Problem::new("fetches must be from a second to a day apart").next("write it like 1m");
    Some(parse_duration(text)?).filter(is_allowed).ok_or(refusal)
}

fn branch(written: &str) -> Result<String, Problem> {
    let name = written.strip_prefix("refs/heads/").unwrap_or(written);
    if name.is_empty() || name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c)) {
        return Err(
            Problem::new(format!("git-branch: `{name}` is not the name of a branch")).next("write it like main")
        );
    }
    Ok(name.into())
}

fn folder(written: &Path) -> Result<PathBuf, Problem> {
    let parts = written.components().filter(|part| *part != Component::CurDir);
    if !parts.clone().all(|part| matches!(part, Component::Normal(_))) {
        let cause = format!("git-folder: {} is not within the repository", written.display());
        return Err(Problem::new(cause).next("write it from the repository's top, like ops/fleet"));
    }
    Ok(parts.collect())
}

/// Gives an absolute path, since git runs in a folder of its own.
fn readable(path: PathBuf) -> Result<PathBuf, Problem> {
    let absolute = std::fs::File::open(&path).and_then(|_| std::path::absolute(&path));
    Ok(absolute.map_err(|error| fs::at(&path, "read", error).to_string())?)
}

#[cfg(test)]
mod tests {
    use fleetd_shared::diagnostic::Source;
    use fleetd_shared::yaml;

    use super::*;

    fn load(text: &str) -> Result<Option<GitSettings>, Diagnostic> {
        let document = yaml::parse_settings(&Source::new("server.yaml", text))?;
        GitSettings::load(GitFlags::default(), &document.settings(SETTINGS)?)
    }

    #[test]
    fn commits_wait_for_approval_unless_the_settings_say_otherwise() {
        assert!(load("").unwrap().is_none());
        let shown = load("git-url: https://example.org/fleet\ngit-folder: ./ops/").unwrap().unwrap().shown();
        assert_eq!((shown.mode, shown.name.as_str(), shown.folder.as_str()), (FollowMode::Approve, "main", "ops"));
    }

    #[test]
    fn a_mistake_in_the_settings_is_named_and_shows_no_password() {
        let url = "git-url: https://example.org/fleet\n";
        for (text, expected) in [
            ("git-url: https://ada:hunter2@example.org/fleet".into(), "holds a login"),
            ("git-url: https://hunter2@example.org/fleet".into(), "holds a login"),
            ("git-url: ada:hunter2@example.org/fleet".into(), "not the URL"),
            ("git-url: http://example.org/fleet".into(), "plain HTTP"),
            ("git-url: git@example.org:fleet".into(), "git-known-hosts"),
            ("git-mode: apply".into(), "give git-url"),
            (format!("{url}git-folder: ../other"), "not within the repository"),
            (format!("{url}git-branch: 'a:b'"), "not the name of a branch"),
            (format!("{url}git-every: 0s"), "a second to a day"),
            (format!("{url}git-token-file: /no/such/file"), "cannot read /no/such/file"),
        ] {
            let said = load(&text).unwrap_err().to_string();
            assert!(said.contains(expected) && !said.contains("hunter2"), "{text}: {said}");
        }
    }

    #[test]
    fn a_secret_is_read_as_editors_save_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(file.path(), bytes).unwrap();
            SecretFile(file.path().into()).read().ok().map(|secret| secret.expose().to_owned())
        };
        assert_eq!([read(b"\xef\xbb\xbfab\r\n"), read(b"\xff\xfea\0b\0")], [Some("ab".into()), Some("ab".into())]);
        assert_eq!([read(b"\n"), read(b"user\ntoken\n")], [None, None]);
    }
}
