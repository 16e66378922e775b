//! `user.*` and `group.*`.

use anyhow::{Context, Result};
use nix::unistd::{Group, User};
use serde_json::{Value, json};

use super::Functions;
use crate::host::accounts;
use crate::host::command::Command;

pub(super) const FUNCTIONS: Functions = &[
    ("file.group_to_gid", |_, arguments| {
        Ok(accounts::gid(&arguments.required("group")?)?.map_or("".into(), Value::from))
    }),
    (
        "file.user_to_uid",
        |_, arguments| Ok(accounts::uid(&arguments.required("user")?)?.map_or("".into(), Value::from)),
    ),
    ("group.info", |_, arguments| group_info(&arguments.required("name")?)),
    ("user.info", |_, arguments| user_info(&arguments.required("name")?)),
    ("user.list_groups", |_, arguments| {
        Ok(user_info(&arguments.required("name")?)?.get("groups").cloned().unwrap_or(json!([])))
    }),
    ("user.list_users", |_, _| users()),
    ("user.primary_group", |_, arguments| primary_group(&arguments.required("name")?)),
];

/// Empty for a user that does not exist.
fn user_info(name: &str) -> Result<Value> {
    let Some(user) = User::from_name(name)? else { return Ok(json!({})) };
    let mut groups = accounts::extra_groups(&user)?;
    groups.extend(accounts::group_name(user.gid)?);
    let mut info = json!({
        "gid": user.gid.as_raw(), "groups": groups, "home": user.dir, "name": user.name,
        "passwd": user.passwd.to_string_lossy(), "shell": user.shell, "uid": user.uid.as_raw(),
    });
    let gecos = user.gecos.to_string_lossy();
    let fields = gecos.splitn(5, ',').chain(std::iter::repeat(""));
    for (key, field) in ["fullname", "roomnumber", "workphone", "homephone", "other"].into_iter().zip(fields) {
        info[key] = field.into();
    }
    Ok(info)
}

fn group_info(name: &str) -> Result<Value> {
    Ok(Group::from_name(name)?.map_or(json!({}), |group| {
        json!({"name": group.name, "passwd": group.passwd.to_string_lossy(), "gid": group.gid.as_raw(), "members": group.mem})
    }))
}

fn primary_group(name: &str) -> Result<Value> {
    let user = User::from_name(name)?.with_context(|| format!("the user {name} does not exist"))?;
    Ok(accounts::group_name(user.gid)?.into())
}

fn users() -> Result<Value> {
    let listing = Command::tool("getent", ["passwd"]).check()?;
    let mut names: Vec<&str> = listing.lines().filter_map(|line| line.split(':').next()).collect();
    names.sort_unstable();
    Ok(names.into())
}
