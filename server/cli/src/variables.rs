//! `--var` and `--var-file`. They become files of the tree, so the server's revision has the same values.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use fleetd_daemon::directory::{FleetDirectory, Variables};
use fleetd_provision::fleet::{VAR_FLAGS_PATH, overridden_variables};
use fleetd_shared::yaml::quote;

use crate::exit::bad_input;

#[derive(Clone, Default, clap::Args)]
pub struct Overrides {
    /// Set a variable of fleet.yaml; may be repeated, and wins over --var-file
    #[arg(long = "var", global = true, value_name = "NAME=VALUE", value_parser = assignment)]
    vars: Vec<(String, String)>,
    /// Take variables from a YAML mapping; may be repeated, and the last wins
    #[arg(long = "var-file", global = true, value_name = "FILE")]
    var_files: Vec<PathBuf>,
    /// Give up a value that an earlier --var or --var-file set; may be repeated
    #[arg(long = "drop-var", global = true, value_name = "NAME")]
    pub drop_vars: Vec<String>,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.trim().into(), value.into()))
}

impl Variables for Overrides {
    fn add_to(&self, directory: &mut FleetDirectory) -> Result<()> {
        refuse_split("--var", self.vars.len())?;
        refuse_split("--var-file", self.var_files.len())?;
        refuse_split("--drop-var", self.drop_vars.len())?;
        directory.add_var_files(&self.var_files)?;
        // Sorted, so that the order of the flags makes no new revision.
        let vars: BTreeMap<_, _> = self.vars.iter().cloned().collect();
        if !vars.is_empty() {
            let lines: String =
                vars.iter().map(|(name, value)| format!("{}: {}\n", quote(name), quote(value))).collect();
            directory.add_bytes(VAR_FLAGS_PATH, "--var".into(), lines.into());
        }
        let given = overridden_variables(directory);
        if let Some(name) = self.drop_vars.iter().find(|name| given.contains(*name)) {
            return Err(bad_input(format!(
                "--drop-var drops `{name}`, and --var or --var-file sets it; leave one out"
            )));
        }
        Ok(())
    }
}

/// Of a global flag that stands both before and after the command, clap silently keeps only the later values.
fn refuse_split(flag: &str, kept: usize) -> Result<()> {
    let words = std::env::args_os().take_while(|word| word != "--");
    let given = words.filter(|word| word.to_string_lossy().split('=').next() == Some(flag)).count();
    if (1..given).contains(&kept) {
        return Err(bad_input(format!("{flag} stands both before and after the command; put them all after it")));
    }
    Ok(())
}
