//! `sysctl.present` sets the running kernel, and the file that sets it at the next boot.

use anyhow::{Context as _, Result, ensure};

use super::file::Writing;
use super::ownership::{Entry, Ownership};
use super::plan::Plan;
use super::text::sysctl::{self, squeezed};
use super::{Context, Finding, Task, container};
use crate::arguments::plain;

pub(super) const OWN_FILE: &str = "/etc/sysctl.d/99-fleetd.conf";
/// It would be read after ours, and undo it.
pub(super) const SALTS_FILE: &str = "/etc/sysctl.d/99-salt.conf";

pub(super) fn present<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("kernel settings")?;
    let (name, value, mut plan) =
        (plain(task.name, "setting")?, squeezed(&task.arguments.required("value")?), Plan::default());
    let path = format!("/proc/sys/{}", sysctl::path_of(name));
    ensure!(!path.contains(".."), "`{name}` is not a kernel setting");
    let present = std::fs::read_to_string(&path).ok().map(|text| squeezed(&text));
    // An earlier state may yet make the interface that a setting of the network belongs to.
    let may_appear = present.is_none() && path.starts_with("/proc/sys/net/") && context.prediction.has_changes();
    if context.host.container().is_some() && !may_appear && !container::can_set(&sysctl::path_of(name)) {
        return setting_of_host(name, &value, present);
    }
    ensure!(
        present.is_some() || context.prediction.has_changes(),
        "the kernel has no setting {name}; is its module loaded?"
    );
    if present.as_ref() != Some(&value) {
        let value = value.clone();
        plan.describe(name, value.as_str()).then(move |_| {
            std::fs::write(path, &value).with_context(|| format!("the kernel refuses {name} = {value}"))
        });
    }
    persist(context, task, &value, &mut plan)?;
    plan.about(format!("The kernel setting {name}"))
}

/// A container can only look. Its own file would set nothing, so that stays as it is.
fn setting_of_host(name: &str, value: &str, present: Option<String>) -> Result<Finding<'static>> {
    let present = present.with_context(|| {
        format!("this container has no setting {name}; check the name, and set it or load its module on the node")
    })?;
    ensure!(
        present == value,
        "this container cannot change {name} from {present} to {value}, since its host controls that setting; set it \
         on the node, or use a VM"
    );
    Ok(Finding::Correct(format!("The kernel setting {name} is in the correct state on the host")))
}

pub(super) fn persist(context: &Context<'_>, task: &Task<'_>, value: &str, plan: &mut Plan<'_>) -> Result<()> {
    let usual = if context.host.path(SALTS_FILE).exists() { SALTS_FILE } else { OWN_FILE };
    let file = task.arguments.text_or("config", usual);
    let mut ownership = Ownership::of(context, task, [Entry::new(&file, task.name)])?;
    ownership.claim(context, |_| Ok(file == usual))?;
    ownership.edit(
        context,
        plan,
        (&file, Writing::with_parents()),
        |old| sysctl::set(old, task.name, value),
        sysctl::remove,
    )
}
