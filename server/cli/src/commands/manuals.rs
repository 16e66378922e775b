//! `fleetd completions`, and the man pages and completions that packages ship.

use std::path::Path;

use anyhow::Result;
use clap_complete::Shell;
use fleetd_shared::fs;

use crate::{output, programs};

#[derive(clap::Args)]
#[command(after_help = "For bash, add this to ~/.bashrc: source <(fleetd completions bash)")]
pub struct Args {
    /// The shell that is to read it
    shell: Shell,
    /// The program to complete
    #[arg(default_value = "fleetd", value_parser = ["fleetd", "fleetd-key", "fleetd-agent"])]
    program: String,
}

pub fn completions(Args { shell, program }: Args) -> Result<()> {
    for command in programs().into_iter().filter(|command| command.get_name() == program) {
        output::data(&String::from_utf8(script(shell, command))?);
    }
    Ok(())
}

/// Into a folder for each program, laid out as `/usr/share` is.
pub fn write_all(folder: &Path) -> Result<()> {
    for command in programs() {
        let name = command.get_name();
        let made = |part: &str| {
            let path = folder.join(name).join(part);
            std::fs::create_dir_all(&path).map_err(|error| fs::at(&path, "create", error)).map(|()| path)
        };
        clap_mangen::generate_to(command.clone(), made("man/man1")?)?;
        for (shell, part, file) in [
            (Shell::Bash, "bash-completion/completions", name.into()),
            (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
            (Shell::Zsh, "zsh/site-functions", format!("_{name}")),
        ] {
            fs::write_atomic(&made(part)?.join(file), &script(shell, command.clone()), 0o644)?;
        }
    }
    Ok(())
}

fn script(shell: Shell, mut command: clap::Command) -> Vec<u8> {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, name, &mut script);
    script
}
