//! A container has no cloud-init, so a script does the same for it at its first start.

use fleetd_shared::text::shell_quote;
use fleetd_shared::yaml::Node;
use serde_json::Value;

use super::Invitation;
use crate::vm::Container;

const FUNCTIONS: &str = include_str!("../../../../cloud-init/prepare-container.sh");

/// `config` is a cloud-config that has only `users`. The agent waits for the next start, which is the first that counts.
pub(super) fn script(config: &Node, container: &Container, invitation: Option<&Invitation>) -> String {
    let mut lines = vec![FUNCTIONS.to_owned()];
    lines.extend(invitation.map(|_| "require_systemd_and_glibc".into()));
    lines.push("await_init".into());
    config.to_json()["users"].as_array().into_iter().flatten().for_each(|user| add_user(user, container, &mut lines));
    lines.extend(invitation.map(|invitation| format!("FLEETD_START=later\n{}", invitation.installer())));
    lines.join("\n")
}

fn add_user(user: &Value, container: &Container, lines: &mut Vec<String>) {
    let word = |value: &Value| shell_quote(value.as_str().unwrap_or_default()).into_owned();
    let name = word(&user["name"]);
    lines.push(format!("add_user {name}"));
    lines.extend(user.get("hashed_passwd").map(|hash| format!("set_password {name} {}", word(hash))));
    lines.extend(user.get("sudo").map(|_| format!("allow_sudo {name}")));
    let keys = user["ssh_authorized_keys"].as_array().into_iter().flatten();
    let home = match user["name"].as_str().unwrap_or_default() {
        "root" => "/root".into(),
        other => format!("/home/{other}"),
    };
    // If that folder is a home on the node too, a key in it would open the node.
    if container.has_in_a_bind(&format!("{home}/.ssh")) {
        lines.extend(
            keys.take(1).map(|_| format!("warn \"the home of \"{name}\" is a bind mount, so it got no ssh keys\"")),
        );
    } else {
        lines.extend(keys.map(|key| format!("authorize_key {name} {}", word(key))));
    }
}
