//! Users and groups, read through the system's name service so that LDAP and SSSD accounts count.

use std::collections::BTreeSet;
use std::ffi::CString;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Gid, Group, Uid, User, getgrouplist};

pub(crate) fn user(name: &str) -> Result<Option<User>> {
    Ok(match name.parse() {
        Ok(uid) => User::from_uid(Uid::from_raw(uid))?,
        Err(_) => User::from_name(name)?,
    })
}

pub(crate) fn required_user(name: &str) -> Result<User> {
    user(name)?.with_context(|| format!("the user {name} does not exist"))
}

/// A number stands for itself, whether or not an account has it.
pub(crate) fn uid(name: &str) -> Result<Option<u32>> {
    name.parse().map(Some).or_else(|_| Ok(User::from_name(name)?.map(|user| user.uid.as_raw())))
}

pub(crate) fn gid(name: &str) -> Result<Option<u32>> {
    name.parse().map(Some).or_else(|_| Ok(Group::from_name(name)?.map(|group| group.gid.as_raw())))
}

/// The names of a user's groups, other than the primary one.
pub(crate) fn extra_groups(user: &User) -> Result<BTreeSet<String>> {
    let gids = getgrouplist(&CString::new(user.name.as_str())?, user.gid)?;
    let named = gids.into_iter().filter(|gid| *gid != user.gid).map(group_name);
    named.filter_map(Result::transpose).collect()
}

pub(crate) fn group_name(gid: Gid) -> Result<Option<String>> {
    Ok(Group::from_gid(gid)?.map(|group| group.name))
}

/// Refuses what the account tools would read as a flag or as several names.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_valid = !name.is_empty() && !name.starts_with('-') && !name.contains([',', ':', '/', ' ', '\n']);
    ensure!(is_valid, "`{name}` is not a valid user or group name");
    Ok(())
}
