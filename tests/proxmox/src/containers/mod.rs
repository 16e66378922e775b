//! What only containers have. Power, snapshots, HA and destroying are shared with VMs.

mod by_hand;
mod console;
mod creating;
mod migration;
mod mounts;
mod moving;
mod pct;
mod pending;
mod privileges;
mod programs;
mod reading;
mod runtime;
mod settings;
mod templates;
mod terminal;
mod websocket;

use serde_json::Value;

pub use self::by_hand::Console;
pub(crate) use self::console::Consoles;
pub(crate) use self::creating::create;
pub(crate) use self::migration::relocate;
pub use self::pct::{Script, Way};
pub(crate) use self::pending::apply_pending;
pub(crate) use self::programs::Programs;
pub(crate) use self::reading::{on, shown, status};
pub(crate) use self::runtime::boot;
pub use self::runtime::{ContainerBoot, ContainerExit, Containers};
pub(crate) use self::templates::{APPLIANCES, appliances, download_appliance};
pub(crate) use self::websocket::Upgrade;
use crate::Vm;
use crate::http::Refusal;
use crate::routes::Target;

pub(crate) fn dispatch(target: &Target<'_>, path: &[&str]) -> Result<Value, Refusal> {
    match (target.request.method.as_str(), path) {
        ("GET", ["interfaces"]) => reading::interfaces(target),
        ("PUT", ["config"]) => settings::update(target),
        ("PUT", ["resize"]) => mounts::resize(target),
        ("POST", ["move_volume"]) => moving::move_volume(target),
        ("POST", ["migrate"]) => migration::migrate(target),
        ("POST", ["termproxy"]) => console::listen(target),
        ("GET", ["vncwebsocket"]) => console::check_ticket(target),
        _ => Err(target.request.not_implemented()),
    }
}

/// The text is not that for a VM.
fn check_digest(container: &Vm, digest: Option<&str>) -> Result<(), String> {
    container
        .check_digest(digest)
        .map_err(|_| "detected modified configuration - file changed by other user? Try again.".into())
}
