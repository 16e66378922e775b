//! One option of a disk, a NIC or a device, in the words of the fleet file.

use fleetd_shared::units::Size;

#[derive(Debug, Clone, PartialEq)]
pub struct Setting {
    pub name: &'static str,
    pub value: Option<String>,
    pub takes_effect: When,
}

/// When a running VM gets a new value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum When {
    AtOnce,
    AtStart,
    AtRebuild,
}

impl Setting {
    pub(super) fn new(name: &'static str, value: Option<impl ToString>, takes_effect: When) -> Self {
        Self { name, value: value.map(|value| value.to_string()), takes_effect }
    }

    pub(super) fn live(name: &'static str, value: Option<impl ToString>) -> Self {
        Self::new(name, value, When::AtOnce)
    }

    pub(super) fn at_start(name: &'static str, value: Option<impl ToString>) -> Self {
        Self::new(name, value, When::AtStart)
    }
}

pub(super) const UNLIMITED: &str = "unlimited";

pub(super) fn rate(each_second: Size) -> String {
    if each_second.0 == 0 { UNLIMITED.into() } else { format!("{each_second}/s") }
}

/// What is not used is left out of the stored record.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
