//! The address of a git repository. Only forms that are understood here reach the `git` program, so that the two agree
//! on which host is meant. No error repeats the text, which may hold a password.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use fleetd_shared::diagnostic::Problem;
use reqwest::Url;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Protocol {
    Https,
    Http,
    Ssh,
}

#[derive(Debug, Clone, PartialEq)]
pub struct GitUrl {
    pub protocol: Protocol,
    pub host: String,
    /// All before the path, like `https://example.org:8443/` or `git@example.org:`.
    start: String,
    path: String,
}

impl GitUrl {
    /// Like `https://example.org:8443`, for HTTP and HTTPS.
    pub fn origin(&self) -> &str {
        self.start.trim_end_matches('/')
    }

    pub fn is_loopback(&self) -> bool {
        let address = self.host.trim_matches(['[', ']']).parse::<IpAddr>();
        self.host == "localhost" || address.is_ok_and(|address| address.is_loopback())
    }

    /// The repository that an entry of this one's `.gitmodules` names.
    pub fn submodule(&self, written: &str) -> Result<Self, Problem> {
        if !written.starts_with("./") && !written.starts_with("../") {
            return without_login(written).parse();
        }
        let mut parts: Vec<&str> = self.path.trim_end_matches('/').split('/').collect();
        for part in written.split('/').filter(|part| !["", "."].contains(part)) {
            if part != ".." {
                parts.push(part);
            } else if parts.pop().is_none() {
                return Err(Problem::new("the URL has more `..` than the repository's has folders"));
            }
        }
        format!("{}{}", self.start, parts.join("/")).parse()
    }

    fn with_scheme(text: &str) -> Result<Self, Problem> {
        let url = Url::parse(text).map_err(|_| unknown_form())?;
        let protocol = match url.scheme() {
            "https" => Protocol::Https,
            "http" => Protocol::Http,
            "ssh" => Protocol::Ssh,
            _ => return Err(unknown_form()),
        };
        if url.password().is_some() || (protocol != Protocol::Ssh && !url.username().is_empty()) {
            return Err(Problem::new("the URL holds a login").next("leave that out, and use git-token-file"));
        }
        let host = url.host_str().ok_or_else(unknown_form)?.to_lowercase();
        let is_host = is_plain_name(&host) || host.starts_with('[');
        let is_user = url.username().is_empty() || is_plain_name(url.username());
        if !is_host || !is_user || url.query().is_some() || url.fragment().is_some() {
            return Err(unknown_form());
        }
        let path = url.path().strip_prefix('/').ok_or_else(unknown_form)?;
        let start = url.as_str().strip_suffix(path).ok_or_else(unknown_form)?;
        Ok(Self { protocol, host, start: start.into(), path: path.into() })
    }

    /// Like `git@example.org:ops/fleet.git`. With a second colon, git would run a helper program of the host's name.
    fn like_scp(text: &str) -> Result<Self, Problem> {
        let (login, path) = text.split_once(':').ok_or_else(unknown_form)?;
        let (user, host) = login.split_once('@').map_or((None, login), |(user, host)| (Some(user), host));
        if !is_plain_name(host)
            || !user.is_none_or(is_plain_name)
            || path.starts_with('-')
            || path.contains([':', '@', '['])
        {
            return Err(unknown_form());
        }
        Ok(Self { protocol: Protocol::Ssh, host: host.to_lowercase(), start: format!("{login}:"), path: path.into() })
    }
}

impl FromStr for GitUrl {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        if text.contains(char::is_control) {
            return Err(unknown_form());
        }
        let url = if text.contains("://") { Self::with_scheme(text)? } else { Self::like_scp(text)? };
        // Git decodes a whole ssh URL before it looks for the host in it.
        let could_hide_host = url.protocol == Protocol::Ssh && url.path.contains(['%', '[']);
        if url.path.is_empty() || could_hide_host { Err(unknown_form()) } else { Ok(url) }
    }
}

impl fmt::Display for GitUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.start, self.path)
    }
}

/// Some hosts put the name of whoever copies a URL into it.
fn without_login(written: &str) -> String {
    let has_login = |url: &Url| url.scheme().starts_with("http") && url.authority().contains('@');
    let Some(mut url) = Url::parse(written).ok().filter(has_login) else {
        return written.into();
    };
    let _ = (url.set_username(""), url.set_password(None));
    url.into()
}

fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn unknown_form() -> Problem {
    Problem::new("this is not the URL of a repository over HTTPS or ssh")
        .next("write it like https://example.org/ops/fleet.git or git@example.org:ops/fleet.git")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_submodules_url_is_found_from_its_parents() {
        for (parent, written, expected) in [
            ("https://a.example/ops/fleet.git", "../ntp.git", "https://a.example/ops/ntp.git"),
            ("https://A.example:443/ops/fleet/", "../../x/ntp", "https://a.example/x/ntp"),
            ("git@a.example:fleet.git", "../ntp.git", "git@a.example:ntp.git"),
            ("ssh://git@a.example:2222/srv/fleet", "./ntp", "ssh://git@a.example:2222/srv/fleet/ntp"),
            ("git@a.example:fleet.git", "https://ada:pw@b.example/ntp", "https://b.example/ntp"),
        ] {
            assert_eq!(parent.parse::<GitUrl>().unwrap().submodule(written).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn no_url_names_a_file_a_program_or_an_option() {
        let parent: GitUrl = "https://a.example/ops/fleet.git".parse().unwrap();
        for written in [
            "/srv/other",
            "file:///srv/other",
            "ext::program",
            "git://a.example/x",
            "-option:x",
            "ssh://-option/x",
            "a.example:-option",
            "ssh://a.example/x@[b.example]/y",
            "../../../b.example/x",
            "https://a.example/x\ny",
        ] {
            assert!(parent.submodule(written).is_err(), "{written}");
        }
    }
}
