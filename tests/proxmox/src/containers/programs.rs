//! The programs that a node and a container that is not real have, and how they call the stand-in.
//!
//! `programs/call` leaves its arguments in a folder, and names that on a pipe. The answer is shell code that it runs.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Weak;

use nix::sys::stat::Mode;
use tempfile::TempDir;

use super::{Way, pct};
use crate::{Shared, StandIn};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/programs");
/// All that a container's shell has besides `sh`. None of them changes this machine.
const TOOLS: [&str; 9] = ["base64", "cat", "head", "sha256sum", "sleep", "stty", "timeout", "tr", "true"];

pub(crate) struct Programs {
    folder: TempDir,
    /// Open for reading too, so that neither end ever waits for the other.
    calls: File,
}

impl Shared {
    pub(super) fn programs(&self) -> &Programs {
        self.programs.get_or_init(|| Programs::install(self.this.clone()).expect("the stand-in can make its programs"))
    }
}

impl StandIn {
    /// A folder for the `PATH` of that node's agent or sshd. It has a `pct` that acts on the stand-in as `root@pam`.
    pub fn node_programs(&self, node: &str) -> PathBuf {
        let folder = self.shared.programs().folder.path().join(node);
        if fs::create_dir(&folder).is_ok() {
            symlink(Path::new(SOURCES).join("call"), folder.join("pct")).expect("the folder is new");
        }
        folder
    }
}

impl Programs {
    fn install(shared: Weak<Shared>) -> io::Result<Self> {
        let folder = tempfile::Builder::new().prefix("proxmox-programs-").tempdir()?;
        let inside = folder.path().join("inside");
        fs::create_dir(&inside)?;
        symlink(Path::new(SOURCES).join("call"), inside.join("sh"))?;
        for tool in TOOLS {
            let found =
                ["/usr/bin", "/bin"].map(|folder| Path::new(folder).join(tool)).into_iter().find(|path| path.exists());
            symlink(found.ok_or_else(|| io::Error::other(format!("{tool} is not installed")))?, inside.join(tool))?;
        }
        let pipe = folder.path().join("calls");
        nix::unistd::mkfifo(&pipe, Mode::S_IRWXU)?;
        let calls = File::options().read(true).write(true).open(pipe)?;
        let lines = BufReader::new(calls.try_clone()?).lines().map_while(Result::ok);
        std::thread::spawn(move || {
            for call in lines.take_while(|line| !line.is_empty()) {
                let shared = shared.clone();
                std::thread::spawn(move || answer(&shared, Path::new(&call)));
            }
        });
        Ok(Self { folder, calls })
    }

    /// The command line for `words` in a container that is not real.
    pub(super) fn inside(&self, vmid: u32, way: Way, words: &[&str]) -> Vec<String> {
        let folder = self.folder.path().display();
        let (directory, path) = (format!("--chdir={folder}"), format!("PATH={folder}/inside"));
        let caller = format!("STAND_IN_CALLER={vmid} {way:?}");
        ["/usr/bin/env", "-i", &directory, &path, &caller].iter().chain(words).map(|word| (*word).into()).collect()
    }

    /// Threads may keep the stand-in's state for longer than the test runs, so this is not left to dropping it.
    pub fn remove(&self) {
        let _ = writeln!(&self.calls);
        let _ = fs::remove_dir_all(self.folder.path());
    }
}

/// The first argument is the folder that the program was found in.
fn answer(shared: &Weak<Shared>, call: &Path) -> io::Result<()> {
    let mut answer = File::options().write(true).open(call.join("answer"))?;
    let shared = shared.upgrade().ok_or(io::ErrorKind::BrokenPipe)?;
    let text = fs::read_to_string(call.join("arguments"))?;
    let code = match text.split_terminator('\0').collect::<Vec<_>>()[..] {
        ["inside", caller] => pct::record(&shared, caller, &fs::read(call.join("input"))?),
        [node, ref arguments @ ..] => pct::run(&shared, node, arguments),
        [] => String::new(),
    };
    answer.write_all(code.as_bytes())
}
