//! Questions for the person at the terminal.

use std::io::{IsTerminal, Read, Write, stderr, stdin};
use std::os::fd::AsFd;

use anyhow::{Result, bail};
use fleetd_shared::limits;
use fleetd_shared::secret::Secret;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};

use crate::exit::bad_input;
use crate::output::progress;

/// The next line of a paste arrives within this many milliseconds.
const PASTE_MS: u8 = 50;

pub fn is_interactive() -> bool {
    stdin().is_terminal() && stderr().is_terminal()
}

/// For a command that has read all of a pipe, and has a question yet to ask. Without a terminal, nothing changes.
pub fn take_answers_from_terminal() {
    if let Ok(terminal) = std::fs::File::open("/dev/tty") {
        let _ = nix::unistd::dup2_stdin(terminal);
    }
}

pub fn is_yes(answer: &str) -> bool {
    ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}

/// Goes on only after `-y`, or a typed yes.
pub fn confirm(question: &str, assume_yes: bool) -> Result<()> {
    if assume_yes {
        return Ok(());
    }
    if !is_interactive() {
        return Err(bad_input(format!("there is no terminal to ask \"{question}\"; pass -y to say yes")));
    }
    if !is_yes(&ask(&format!("{question} [y/N] "))?) {
        bail!("nothing was changed");
    }
    Ok(())
}

/// For what a habitual `y` must not start. Without a terminal the answer is no.
pub fn is_confirmed_by(word: &str, warning: &str) -> Result<bool> {
    Ok(is_interactive() && ask(&format!("{warning} Type `{word}` to allow that: "))?.trim() == word)
}

pub fn answer(question: &str, default: &str) -> Result<String> {
    match ask(&if default.is_empty() { format!("{question}: ") } else { format!("{question} [{default}]: ") })? {
        typed if typed.is_empty() => bail!("the question \"{question}\" got no answer"),
        typed if typed.trim().is_empty() => Ok(default.into()),
        typed => Ok(typed.trim().into()),
    }
}

/// The first offer is the default. Any other text can be typed too.
pub fn choose(question: &str, offers: &[String]) -> Result<String> {
    offers
        .iter()
        .zip(1..)
        .filter(|_| offers.len() > 1)
        .for_each(|(offer, number)| progress(&format!("  {number}. {offer}")));
    loop {
        let typed = answer(question, offers.first().map_or("", String::as_str))?;
        let numbered = typed.parse::<usize>().ok().and_then(|number| offers.get(number.checked_sub(1)?));
        if !typed.is_empty() {
            return Ok(numbered.cloned().unwrap_or(typed));
        }
    }
}

fn ask(prompt: &str) -> Result<String> {
    write!(stderr(), "{}", fleetd_shared::text::printable(prompt))?;
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    Ok(answer)
}

/// From a terminal, with its line ending.
pub fn read_hidden_line(prompt: &str) -> Result<String> {
    let shown = tcgetattr(stdin())?;
    let mut hidden = shown.clone();
    hidden.local_flags = (hidden.local_flags - LocalFlags::ECHO) | LocalFlags::ECHONL;
    tcsetattr(stdin(), SetArg::TCSANOW, &hidden)?;
    let answer = ask(prompt);
    let has_more = poll(&mut [PollFd::new(stdin().as_fd(), PollFlags::POLLIN)], PASTE_MS)? > 0;
    // Flushing drops the rest of a pasted block, which the shell would otherwise run.
    tcsetattr(stdin(), SetArg::TCSAFLUSH, &shown)?;
    if has_more {
        return Err(bad_input("that is more than one line, and nothing was set; pipe it in from a file"));
    }
    answer
}

/// One hidden line from a terminal, or all of a pipe. A single line loses its line ending; several keep theirs.
pub fn read_secret(prompt: &str) -> Result<Secret> {
    let text = if stdin().is_terminal() {
        read_hidden_line(prompt)?
    } else {
        let mut bytes = Vec::new();
        stdin().take(limits::SECRET as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > limits::SECRET {
            return Err(bad_input(format!("the secret is over the limit of {}", limits::bytes(limits::SECRET))));
        }
        fleetd_shared::text::decode(&bytes).map_err(|_| bad_input("the secret is not text; encode it with base64"))?
    };
    match text.trim_end_matches('\n') {
        "" => Err(bad_input("the secret is empty; type it at the prompt, or pipe it in")),
        line if !line.contains('\n') => Ok(Secret::new(line)),
        _ => Ok(Secret::new(text)),
    }
}
