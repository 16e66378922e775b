//! A state's `retry` argument.

use std::time::Duration;

use anyhow::{Context, Result};
use fleetd_shared::digest::random_fraction;
use fleetd_shared::state::{Call, State, as_flag};

use crate::arguments::Arguments;

/// How often a state is tried, and until which result.
pub(super) struct Retry {
    pub attempts: f64,
    pub until: bool,
    /// In seconds, like `splay`.
    interval: f64,
    splay: f64,
}

impl Retry {
    pub fn of(state: &State) -> Result<Option<Self>> {
        let given = Arguments(&state.arguments).get("retry").filter(|retry| as_flag(retry) != Some(false));
        let Some(given) = given else { return Ok(None) };
        let settings = Call::from_items("retry", given).kwargs;
        let settings = Arguments(&settings);
        let number = |name: &str, default: &str| {
            let number = settings.text_or(name, default).parse().ok();
            let number = number.filter(|number| (0.0..=86_400.0).contains(number));
            number.with_context(|| format!("`{name}` of `retry` must be a number up to 86400"))
        };
        Ok(Some(Self {
            attempts: number("attempts", "2")?,
            until: settings.flag("until", true),
            interval: number("interval", "30")?,
            splay: number("splay", "0")?,
        }))
    }

    pub fn pause(&self) -> Duration {
        Duration::from_secs_f64(self.interval + self.splay * random_fraction())
    }
}
