//! An API token, `user@realm!name=secret`, and what is wrong with one.

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::secret::Secret;

#[derive(Debug, Clone)]
pub struct ApiToken {
    /// With its realm.
    pub user: String,
    pub name: String,
    pub(super) secret: Secret,
}

impl ApiToken {
    /// An error names the faulty part, and never shows the secret one.
    pub fn parse(text: &Secret) -> Result<Self, Problem> {
        let wrong = |cause: &str| {
            Err(Problem::new(format!("the Proxmox token {cause}")).next("write it as user@realm!name=secret"))
        };
        let text = text.expose().trim().trim_matches(['"', '\'']);
        let text = text.strip_prefix("PVEAPIToken=").unwrap_or(text);
        let Some((id, secret)) = text.rsplit_once('=') else {
            return wrong(match text {
                _ if is_uuid(text) => "is only the secret, with no token id before it",
                _ if text.contains('!') => "has no `=secret` after its name",
                _ => {
                    let next_step = "for a password, use `user` and `password`; write it as user@realm!name=secret";
                    return Err(Problem::new("the Proxmox token is not an API token").next(next_step));
                }
            });
        };
        let Some((user, name)) = id.split_once('!') else { return wrong("has no token name, which follows a `!`") };
        if !user.rsplit_once('@').is_some_and(|(user, realm)| !user.is_empty() && !realm.is_empty()) {
            return wrong("has no realm, such as @pam or @pve, after its user");
        }
        if !user.chars().all(|c| c.is_ascii_graphic()) {
            return wrong("has a space or an unusual character in its user");
        }
        if !fleetd_shared::names::is_name(name) {
            return wrong("has a name with characters other than letters, digits, `.`, `-` and `_`");
        }
        if !is_uuid(secret) {
            return wrong(&format!(
                "has a secret of {} characters that is not a UUID, which has 36",
                secret.chars().count()
            ));
        }
        Ok(Self { user: user.into(), name: name.into(), secret: Secret::new(secret) })
    }

    pub(super) fn header(&self) -> String {
        format!("PVEAPIToken={}!{}={}", self.user.replace('%', "%25"), self.name, self.secret.expose())
    }

    /// Explains a 401. Older versions of Proxmox say which part they refused, and newer ones do not.
    pub(super) fn explain_refusal(&self, reason: &str) -> Problem {
        let Self { user, name, .. } = self;
        let list = format!("`pveum user token list {user}`");
        if reason.contains("no such user") {
            Problem::new(format!("Proxmox has no user {user}"))
                .next("check the user and the realm with `pveum user list`")
        } else if reason.contains("no such token") {
            Problem::new(format!("the Proxmox user {user} has no token named {name}"))
                .next(format!("check the name with {list}"))
        } else if reason.contains("invalid token value") {
            Problem::new(format!("the secret of the Proxmox token {user}!{name} is wrong"))
                .next("it is shown only once, so make a new token if it is lost")
        } else if reason.contains("expired") || reason.contains("disabled") {
            Problem::new(format!("Proxmox refused the token {user}!{name}: {reason}")).next("renew or enable it")
        } else {
            Problem::new(format!("Proxmox refused the token {user}!{name}, which is well formed, and did not say why"))
                .next(format!("if {list} shows {name} and it has not expired, the secret after `=` is wrong"))
        }
    }
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
}

#[cfg(test)]
mod tests {
    use super::*;

    const UUID: &str = "01234567-89ab-cdef-0123-456789abcdef";

    fn parse(text: &str) -> Result<ApiToken, String> {
        ApiToken::parse(&Secret::new(text.replace("UUID", UUID))).map_err(String::from)
    }

    #[test]
    fn a_pasted_token_is_cleaned() {
        for text in ["a@pve!t=UUID\r\n", "PVEAPIToken=a@pve!t=UUID", "'a@pve!t=UUID'"] {
            assert_eq!(parse(text).unwrap().header(), format!("PVEAPIToken=a@pve!t={UUID}"));
        }
    }

    #[test]
    fn the_wrong_part_is_named() {
        for (text, part) in [
            ("UUID", "only the secret"),
            ("a@pve!t", "no `=secret`"),
            ("a@pve=UUID", "no token name"),
            ("a!t=UUID", "no realm"),
            ("a@pve!t!u=UUID", "has a name with"),
            ("a@pve!t=UUIDx", "37 characters"),
            ("hunter2", "password"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(part) && !error.contains(UUID), "{error}");
        }
    }

    #[test]
    fn fuzzing_tokens() {
        fleetd_fuzz::texts(&["PVEAPIToken=a@pve!t=UUID"], |text| parse(text).is_ok());
    }
}
