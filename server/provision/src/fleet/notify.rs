//! `notify:`, the destinations that the server tells about events.

use std::collections::BTreeSet;
use std::time::Duration;

use fleetd_shared::address::HostPort;
use fleetd_shared::diagnostic::{Diagnostic, Location, Problem};
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::names::{NAME_RULE, is_name};
use fleetd_shared::secret::Secret;
use fleetd_shared::text::json_name;
use fleetd_shared::tree::Tree;
use fleetd_shared::units::{parse_duration, show_duration};
use fleetd_shared::yaml::{Fields, Node};
use lettre::message::Mailbox;
use reqwest::Url;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::site::read_ca_file;
use crate::providers::{Credential, SecretLookup};

const HOOK_FIELDS: &[&str] = &["token"];
const MAIL_FIELDS: &[&str] = &["from", "to", "tls", "user", "password"];
pub(super) const FIELDS: &[&str] = &[
    "webhook",
    "ntfy",
    "slack",
    "smtp",
    "events",
    "down_after",
    "ca_file",
    "token",
    "from",
    "to",
    "tls",
    "user",
    "password",
];
pub(super) const EVENT_NAMES: &[&str] = &[
    "rollout.failed",
    "rollout.succeeded",
    "run.failed",
    "drift",
    "machine.down",
    "key.pending",
    "backup.missed",
    "token.expiring",
    "git.failed",
    "git.waiting",
];

/// What a destination can be told of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum EventKind {
    #[serde(rename = "rollout.failed")]
    RolloutFailed,
    #[serde(rename = "rollout.succeeded")]
    RolloutSucceeded,
    #[serde(rename = "run.failed")]
    RunFailed,
    #[serde(rename = "drift")]
    Drift,
    #[serde(rename = "machine.down")]
    MachineDown,
    #[serde(rename = "key.pending")]
    KeyPending,
    #[serde(rename = "backup.missed")]
    BackupMissed,
    #[serde(rename = "token.expiring")]
    TokenExpiring,
    #[serde(rename = "git.failed")]
    GitFailed,
    #[serde(rename = "git.waiting")]
    GitWaiting,
}

impl EventKind {
    /// In the order of `EVENT_NAMES`.
    pub const ALL: [Self; 10] = [
        Self::RolloutFailed,
        Self::RolloutSucceeded,
        Self::RunFailed,
        Self::Drift,
        Self::MachineDown,
        Self::KeyPending,
        Self::BackupMissed,
        Self::TokenExpiring,
        Self::GitFailed,
        Self::GitWaiting,
    ];
    /// What a destination without `events` is told of.
    pub const FAILURES: [Self; 5] =
        [Self::RolloutFailed, Self::RunFailed, Self::MachineDown, Self::BackupMissed, Self::GitFailed];
}

/// One entry of `notify:`.
#[derive(Debug)]
pub struct Destination {
    pub channel: Channel,
    pub events: BTreeSet<EventKind>,
    /// How long a machine is silent before it counts as down.
    pub down_after: Duration,
    ca_file: Option<(String, Location)>,
}

#[derive(Debug)]
pub enum Channel {
    Hook(Hook),
    Mail(Mail),
}

/// A URL that takes a POST.
#[derive(Debug)]
pub struct Hook {
    pub format: HookFormat,
    url: Credential,
    token: Option<Credential>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HookFormat {
    Webhook,
    Ntfy,
    Slack,
}

#[derive(Debug)]
pub struct Mail {
    pub host: String,
    pub port: u16,
    pub tls: MailTls,
    pub from: Mailbox,
    pub to: Vec<Mailbox>,
    /// A user and a password. There is none without TLS.
    login: Option<(String, Credential)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MailTls {
    /// A server that does not offer it gets nothing.
    StartTls,
    Implicit,
    None,
}

impl Destination {
    pub(super) fn read(name: &str, node: &Node) -> Result<Self, Diagnostic> {
        // The line may hold a URL.
        Self::read_fields(name, node).map_err(Diagnostic::without_excerpt)
    }

    fn read_fields(name: &str, node: &Node) -> Result<Self, Diagnostic> {
        let needs_one_kind = || {
            node.error("a destination needs exactly one of `webhook`, `ntfy`, `slack` and `smtp`")
                .hint("write it like `ops: {ntfy: !secret NAME}`")
        };
        if node.entries().is_err() {
            return Err(needs_one_kind());
        }
        if !is_name(name) {
            return Err(node.error(format!("`{name}` is not a valid name for a destination")).hint(NAME_RULE));
        }
        let fields = node.fields(FIELDS)?;
        let (channel, of_other_kind) = match ["webhook", "ntfy", "slack", "smtp"].map(|kind| fields.get(kind)) {
            [Some(url), None, None, None] => (Hook::read(HookFormat::Webhook, url, &fields)?, MAIL_FIELDS),
            [None, Some(url), None, None] => (Hook::read(HookFormat::Ntfy, url, &fields)?, MAIL_FIELDS),
            [None, None, Some(url), None] => (Hook::read(HookFormat::Slack, url, &fields)?, MAIL_FIELDS),
            [None, None, None, Some(server)] => (Mail::read(server, &fields)?, HOOK_FIELDS),
            _ => return Err(needs_one_kind()),
        };
        if let Some((key, value)) = of_other_kind.iter().find_map(|key| Some((key, fields.get(key)?))) {
            return Err(value.error(format!("`{key}` is not a setting of `{}`", channel.kind())).hint("remove it"));
        }
        let down_after = fields.optional("down_after", |time| time.read(silence))?;
        Ok(Self {
            channel,
            events: read_events(&fields)?,
            down_after: down_after.unwrap_or(limits::NOTIFY_DOWN_AFTER),
            ca_file: fields.optional("ca_file", |file| Ok((file.string()?, file.at.clone())))?,
        })
    }

    pub fn credentials(&self) -> Vec<&Credential> {
        match &self.channel {
            Channel::Hook(hook) => std::iter::once(&hook.url).chain(&hook.token).collect(),
            Channel::Mail(mail) => mail.login.iter().map(|(_, password)| password).collect(),
        }
    }

    /// The text of its `ca_file`. Without one, the system's roots hold.
    pub fn certificates(&self, tree: &dyn Tree) -> Result<Option<Vec<u8>>, Diagnostic> {
        let Some((path, at)) = &self.ca_file else { return Ok(None) };
        let mistake = |cause: String| {
            let hint = "name a *.pem or *.crt file beside fleet.yaml, or an absolute path on the server";
            at.error(format!("cannot read the `ca_file` {path}: {cause}")).hint(hint).without_excerpt()
        };
        let pem = read_ca_file(path, tree).map_err(|error| mistake(error.to_string()))?;
        // Windows writes a byte order mark, or UTF-16.
        let pem = fleetd_shared::text::decode_lossy(&pem).into_bytes();
        if !reqwest::Certificate::from_pem_bundle(&pem).is_ok_and(|found| !found.is_empty()) {
            return Err(mistake("it holds no certificate in PEM form".into()));
        }
        Ok(Some(pem))
    }

    /// What can be told without the server's files and the secrets' values.
    pub fn check_offline(&self, tree: &dyn Tree, secrets: SecretLookup<'_>) -> Result<(), Diagnostic> {
        if self.ca_file.as_ref().is_some_and(|(path, _)| !path.starts_with('/')) {
            self.certificates(tree)?;
        }
        self.credentials().into_iter().try_for_each(|credential| open(credential, secrets).map(drop))
    }

    pub fn check(&self, tree: &dyn Tree, secrets: SecretLookup<'_>) -> Result<(), Diagnostic> {
        self.certificates(tree)?;
        match &self.channel {
            Channel::Hook(hook) => hook.url(secrets).and(hook.token(secrets)).map(drop),
            Channel::Mail(mail) => mail.login(secrets).map(drop),
        }
    }

    /// Changes with all that decides who is told what, and who sees the credentials. It is only compared.
    pub fn fingerprint(&self, tree: &dyn Tree, secrets: SecretLookup<'_>) -> Digest {
        let mail = match &self.channel {
            Channel::Hook(_) => None,
            Channel::Mail(Mail { host, port, tls, from, to, login }) => {
                Some((host, port, tls, from, to, login.as_ref().map(|(user, _)| user)))
            }
        };
        let credentials: Vec<_> = self
            .credentials()
            .into_iter()
            .map(|it| (it.secret_name(), it.value(secrets).ok().map(|value| Digest::of(value.expose()).to_string())))
            .collect();
        let certificates = self.ca_file.as_ref().map(|(path, _)| {
            (path, tree.content(path.trim_start_matches("./")).ok().map(|content| content.digest.to_string()))
        });
        Digest::of(format!(
            "{:?}",
            (self.channel.kind(), mail, credentials, certificates, &self.events, self.down_after)
        ))
    }
}

impl Channel {
    /// Its key in the fleet file.
    pub fn kind(&self) -> String {
        match self {
            Self::Hook(hook) => json_name(hook.format),
            Self::Mail(_) => "smtp".into(),
        }
    }
}

impl Hook {
    fn read(format: HookFormat, url: &Node, fields: &Fields<'_>) -> Result<Channel, Diagnostic> {
        let hook = Self { format, url: Credential::read(url)?, token: fields.optional("token", Credential::read)? };
        if hook.url.secret_name().is_none() {
            url.read(|text| hook_url(text, format))?;
        }
        Ok(Channel::Hook(hook))
    }

    /// It is a credential, and belongs in no message.
    pub fn url(&self, secrets: SecretLookup<'_>) -> Result<Url, Diagnostic> {
        let url = open(&self.url, secrets)?;
        hook_url(url.expose().trim(), self.format).map_err(|problem| self.url.explain(problem).without_excerpt())
    }

    pub fn token(&self, secrets: SecretLookup<'_>) -> Result<Option<Secret>, Diagnostic> {
        let Some(credential) = &self.token else { return Ok(None) };
        let token = Secret::new(open(credential, secrets)?.expose().trim());
        if token.expose().is_empty() || !token.expose().chars().all(|c| c.is_ascii_graphic()) {
            let problem = Problem::new("the token is not one word of ASCII").next("set its secret to the token alone");
            return Err(credential.explain(problem).without_excerpt());
        }
        Ok(Some(token))
    }
}

impl Mail {
    fn read(server: &Node, fields: &Fields<'_>) -> Result<Channel, Diagnostic> {
        const IMPLICIT_PORT: u16 = 465;
        // The usual error would repeat the value, which may be a URL with a password.
        let not_a_host = |_| Problem::new("`smtp` is not HOST or HOST:PORT").next("write it like mail.example:587");
        let HostPort { host, port } = server.read(|text| text.parse::<HostPort>().map_err(not_a_host))?;
        let choices = [("starttls", MailTls::StartTls), ("implicit", MailTls::Implicit), ("none", MailTls::None)];
        let usual_tls = if port == Some(IMPLICIT_PORT) { MailTls::Implicit } else { MailTls::StartTls };
        let tls = fields.optional("tls", |tls| tls.choice(&choices))?.unwrap_or(usual_tls);
        let port = port.unwrap_or(match tls {
            MailTls::StartTls => 587,
            MailTls::Implicit => IMPLICIT_PORT,
            MailTls::None => 25,
        });

        let login = match (fields.get("user"), fields.get("password")) {
            (None, None) => None,
            _ => Some((fields.required("user")?.string()?, Credential::read(fields.required("password")?)?)),
        };
        let needs_tls = ["password", "ca_file"].into_iter().find_map(|key| Some((key, fields.get(key)?)));
        if let Some((key, value)) = needs_tls.filter(|_| tls == MailTls::None) {
            return Err(value.error(format!("`{key}` needs TLS")).hint(format!("remove `tls: none`, or `{key}`")));
        }

        let mailbox = |node: &Node| node.parse_as::<Mailbox>("one mail address", "ops@example.org");
        let (recipients, to) = (fields.required("to")?, fields.list("to", mailbox)?);
        if !(1..=limits::NOTIFY_RECIPIENTS).contains(&to.len()) {
            let cause = format!("`to` takes from 1 to {} addresses", limits::NOTIFY_RECIPIENTS);
            return Err(recipients.error(cause).hint("for more, use a mailing list"));
        }
        Ok(Channel::Mail(Self { host, port, tls, from: mailbox(fields.required("from")?)?, to, login }))
    }

    /// The user and the password.
    pub fn login(&self, secrets: SecretLookup<'_>) -> Result<Option<(&str, Secret)>, Diagnostic> {
        let Some((user, password)) = &self.login else { return Ok(None) };
        Ok(Some((user, Secret::new(open(password, secrets)?.expose().trim_end_matches(['\r', '\n'])))))
    }
}

/// Whether this value of a destination's setting must be a `!secret`. Any other URL may be one.
pub(super) fn is_credential(setting: &str, text: &str) -> bool {
    let has_login = || Url::parse(text).is_ok_and(|url| !url.username().is_empty() || url.password().is_some());
    match setting {
        "slack" | "token" | "password" => true,
        "webhook" | "ntfy" => has_login(),
        _ => false,
    }
}

fn open(credential: &Credential, secrets: SecretLookup<'_>) -> Result<Secret, Diagnostic> {
    credential.value(secrets).map_err(Diagnostic::without_excerpt)
}

fn read_events(fields: &Fields<'_>) -> Result<BTreeSet<EventKind>, Diagnostic> {
    let Some(listed) = fields.get("events") else { return Ok(EventKind::FAILURES.into()) };
    if listed.items().is_empty() {
        return Err(listed.error("`events` is empty").hint("name some, or leave it out to hear of the failures"));
    }
    let choices: Vec<(&str, EventKind)> = EVENT_NAMES.iter().copied().zip(EventKind::ALL).collect();
    listed.items().iter().map(|name| name.choice(&choices)).collect()
}

fn hook_url(text: &str, format: HookFormat) -> Result<Url, Problem> {
    let is_web = |url: &Url| matches!(url.scheme(), "http" | "https") && !text.contains(char::is_whitespace);
    let Some(url) = Url::parse(text).ok().filter(is_web) else {
        let cause = format!("the value of `{}` is not a URL", json_name(format));
        return Err(Problem::new(cause).next("give the whole URL, from https:// on"));
    };
    if format == HookFormat::Ntfy && url.path().ends_with('/') {
        return Err(Problem::new("the URL does not end in a topic").next("write it like https://ntfy.example/ops"));
    }
    Ok(url)
}

fn silence(text: &str) -> Result<Duration, Problem> {
    const LONGEST: Duration = Duration::from_secs(24 * 3600);
    let time = Some(parse_duration(text)?).filter(|time| *time <= LONGEST);
    time.ok_or_else(|| Problem::new(format!("`down_after` is at most {}", show_duration(LONGEST))).next("shorten it"))
}

#[cfg(test)]
mod tests {
    use fleetd_shared::tree::MemoryTree;

    use super::*;
    use crate::fleet::Fleet;

    const MAIL: &str = "from: a@example.org, to: b@example.org";

    fn read(fields: &str) -> Result<Destination, String> {
        let file = format!("notify:\n  ops: {fields}\n");
        let fleet = Fleet::load(&MemoryTree::new(&[("fleet.yaml", &file)]));
        fleet.map(|mut fleet| fleet.notify.remove("ops").unwrap()).map_err(|mistakes| mistakes[0].to_string())
    }

    #[test]
    fn events_have_the_same_names_in_the_fleet_file_and_in_messages() {
        assert_eq!(EventKind::ALL.map(json_name), EVENT_NAMES);
        assert_eq!(read("{ntfy: 'https://ntfy.example/ops'}").unwrap().events, EventKind::FAILURES.into());
    }

    #[test]
    fn mail_is_encrypted_unless_the_file_says_otherwise() {
        for (fields, expected) in [
            ("smtp: mail.example", (587, MailTls::StartTls)),
            ("smtp: 'mail.example:25'", (25, MailTls::StartTls)),
            ("smtp: 'mail.example:465'", (465, MailTls::Implicit)),
            ("smtp: mail.example, tls: implicit", (465, MailTls::Implicit)),
            ("smtp: mail.example, tls: none", (25, MailTls::None)),
        ] {
            let Channel::Mail(mail) = read(&format!("{{{fields}, {MAIL}}}")).unwrap().channel else { panic!() };
            assert_eq!((mail.port, mail.tls), expected, "{fields}");
        }
    }

    #[test]
    fn a_mistake_names_its_cause_and_its_line_and_shows_no_credential() {
        for (fields, complaint) in [
            ("https://ntfy.example/hunter2", "exactly one of"),
            ("{ntfy: 'https://a.example/hunter2', webhook: 'https://a.example'}", "exactly one of"),
            ("{webhok: 'https://a.example/hunter2'}", "did you mean `webhook`"),
            ("{webhook: 'a.example/hunter2'}", "is not a URL"),
            ("{webhook: 'file:///hunter2'}", "is not a URL"),
            ("{ntfy: 'https://hunter2.example'}", "does not end in a topic"),
            ("{ntfy: 'https://a.example/hunter2', events: [run.faild]}", "did you mean `run.failed`"),
            ("{ntfy: 'https://a.example/hunter2', events: []}", "`events` is empty"),
            ("{ntfy: 'https://a.example/hunter2', to: a@example.org}", "`to` is not a setting of `ntfy`"),
            ("{ntfy: 'https://a.example/hunter2', down_after: 48h}", "at most"),
            ("{ntfy: 'https://a.example/ops', token: hunter2}", "in the clear"),
            ("{ntfy: 'https://ada:hunter2@a.example/ops'}", "in the clear"),
            ("{slack: 'https://a.example/hunter2'}", "in the clear"),
            ("{smtp: 'smtp://ada:hunter2@a.example', MAIL}", "HOST:PORT"),
            ("{smtp: a.example, user: ada, password: hunter2, MAIL}", "in the clear"),
            ("{smtp: a.example, user: ada, password: !secret p, tls: none, MAIL}", "`password` needs TLS"),
            ("{smtp: a.example, user: ada, MAIL}", "`password` is missing"),
            ("{smtp: a.example, from: a@example.org, to: []}", "from 1 to"),
            ("{smtp: a.example, from: a@example.org, to: 'b@example.org, c@example.org'}", "one mail address"),
            ("{smtp: a.example, from: \"a@example.org\\nBcc: c@example.org\", to: b@example.org}", "one mail address"),
        ] {
            let said = read(&fields.replace("MAIL", MAIL)).unwrap_err();
            assert!(said.contains(complaint) && said.contains("fleet.yaml:2"), "{fields}: {said}");
            assert!(!said.contains("hunter2"), "{fields}: {said}");
        }
    }

    #[test]
    fn every_setting_and_every_secrets_value_is_in_the_fingerprint() {
        let hook = "webhook: !secret a";
        let mail = "smtp: a.example, from: a@example.org, to: b@example.org, user: ada, password: !secret a";
        let mut variants =
            vec![hook.to_owned(), mail.to_owned(), "ntfy: !secret a".into(), "webhook: !secret b".into()];
        let more = ["token: !secret a", "events: drift", "down_after: 1h", "ca_file: a.pem"];
        variants.extend(more.map(|more| format!("{hook}, {more}")));
        let changes = [("a.example", "b.example"), ("a.example", "'a.example:25'"), ("a@", "c@"), ("b@", "c@")];
        variants.extend(changes.map(|(from, to)| mail.replace(from, to)));
        variants.extend([mail.replace("ada", "bob"), mail.replace("a.example", "'a.example:587', tls: implicit")]);

        let mut seen = BTreeSet::new();
        for fields in variants {
            for value in ["one", "another"] {
                let destination = read(&format!("{{{fields}}}")).unwrap();
                let fingerprint = destination.fingerprint(&MemoryTree::default(), &|_| Ok(Secret::new(value)));
                assert!(seen.insert(fingerprint), "{fields} with {value}");
            }
        }
    }
}
