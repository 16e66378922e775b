//! `fleetd schema`.

use anyhow::Result;

use crate::output;

pub fn run() -> Result<()> {
    output::json(&fleetd_provision::fleet::json_schema());
    Ok(())
}
