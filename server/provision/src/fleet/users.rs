//! `users`.

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::names::NodeId;
use fleetd_shared::yaml::Node;

use crate::first_boot::{SECRET_PREFIX, User};

/// First-boot data stays readable on the hypervisor, so only a hash goes there.
fn password(node: &Node) -> Result<String, Diagnostic> {
    match node.as_text().map(str::trim) {
        Some(name) if node.tag.as_deref() == Some("!secret") => Ok(format!("{SECRET_PREFIX}{name}")),
        Some(hash) if hash.starts_with('$') && hash.matches('$').count() >= 3 => Ok(hash.into()),
        _ => Err(Diagnostic::error(format!("{}: a password is in the clear", node.at))
            .hint("write `!secret NAME`, or a hash from `mkpasswd`")),
    }
}

pub(super) fn read(node: &Node) -> Result<User, Diagnostic> {
    let fields = node.fields(&["name", "sudo", "ssh_keys", "password"])?;
    Ok(User {
        name: fields
            .required("name")?
            .parse::<NodeId>()
            .map_err(|mistake| Diagnostic { message: "this is not a valid user name".into(), ..mistake })?
            .to_string(),
        sudo: fields.optional("sudo", Node::flag)?.unwrap_or(false),
        ssh_keys: fields.list("ssh_keys", |key| key.read(ssh_key))?,
        password: fields.optional("password", password)?,
    })
}

fn ssh_key(text: &str) -> Result<String, Problem> {
    let words: Vec<&str> = text.split_whitespace().collect();
    let is_type = |word: &str| ["ssh-", "ecdsa-", "sk-"].iter().any(|prefix| word.starts_with(prefix));
    if !text.contains('\n') && words.windows(2).any(|pair| is_type(pair[0]) && pair[1].starts_with("AAAA")) {
        return Ok(text.into());
    }
    Err(Problem::new("this is not one SSH public key").next("paste the line from a file like ~/.ssh/id_ed25519.pub"))
}
