//! A command that has a terminal, and so asks its questions.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use super::wait_for;

pub struct Terminal {
    child: Child,
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    pub fn start(mut command: Command) -> Self {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let end = || terminal.slave.try_clone().unwrap();
        let keyboard = File::from(terminal.master);
        let child = command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();

        let screen = Arc::new(Mutex::new(Vec::new()));
        let mut output = keyboard.try_clone().unwrap();
        let shown = screen.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(size @ 1..) = output.read(&mut buffer) {
                shown.lock().unwrap().extend(&buffer[..size]);
            }
        });
        Self { child, keyboard, screen }
    }

    pub fn wait_to_say(&self, text: &str) -> String {
        let screen = || String::from_utf8_lossy(&self.screen.lock().unwrap()).into_owned();
        wait_for(&format!("it says `{text}`"), screen, |screen| screen.contains(text))
    }

    pub fn type_line(&mut self, line: &str) {
        writeln!(self.keyboard, "{line}").unwrap();
    }

    pub fn wait(&mut self) -> Option<i32> {
        wait_for("it ends", || self.child.try_wait().unwrap(), Option::is_some)?.code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
