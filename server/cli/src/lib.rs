//! The programs `fleetd` and `fleetd-key`.

mod ansible;
mod client;
mod commands;
mod dev_fleet;
mod directory;
mod edit;
mod exit;
mod git;
mod login;
mod names;
mod output;
mod own_key;
mod salt_tree;
mod saved_text;
mod sign_in;
mod terminal;
mod usage;
mod variables;
mod watch;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use fleetd_daemon::api::routes;
use fleetd_provision::fleet::Fleet;

use self::client::Client;
use self::commands::{
    apply, call, catalog, check, destroy, dev, info, init, jobs, join, keys, local, run, secret, server, status, token,
};
use self::directory::FleetDirectory;
use self::output::Format;

/// Provisions VMs, configures them, and tells Prometheus about them.
#[derive(Parser)]
#[command(name = "fleetd", version)]
struct Fleetd {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    context: Context,
}

/// What every command may need.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Common options")]
struct Context {
    /// The server's socket or URL [default: one that runs here, else that of the last `fleetd login`]
    #[arg(long, global = true, env = "FLEETD_SERVER", value_name = "SOCKET|URL")]
    server: Option<PathBuf>,
    /// The fleet directory [default: the nearest one with a fleet.yaml]
    #[arg(short = 'C', global = true, env = "FLEETD_DIR", value_name = "DIR")]
    directory: Option<PathBuf>,
    /// Go on although the server runs a fleet of another name than this directory's
    #[arg(long, global = true)]
    other_fleet: bool,
    /// How data is printed
    #[arg(long, global = true, value_enum, default_value_t, value_name = "FORMAT")]
    out: Format,
    #[command(flatten)]
    overrides: variables::Overrides,
}

impl Context {
    fn client(&self) -> Result<Client> {
        Client::connect(self.server.as_deref(), self.directory.as_deref())
    }

    /// For a command that acts on machines without sending the directory. In a fleet directory, it is meant for that
    /// fleet. A directory with a mistake says nothing, so that it is not in the way in an emergency.
    async fn client_of_this_fleet(&self) -> Result<Client> {
        let client = self.client()?;
        if !self.other_fleet
            && let Some(name) = self.fleet().ok().and_then(|fleet| fleet.settings.name)
            && let Some(served) = client.call(routes::INFO, ()).await?.revision.and_then(|newest| newest.fleet)
            && name != served
        {
            return Err(exit::bad_input(format!(
                "this directory is the fleet `{name}`, and the server runs `{served}`; check -C, --var and --server, \
                 or pass --other-fleet"
            )));
        }
        Ok(client)
    }

    fn fleet_root(&self) -> Result<PathBuf> {
        let missing =
            "there is no fleet.yaml here or above; change to the fleet directory, pass -C DIR, or run `fleetd init`";
        directory::find(self.directory.as_deref())?.ok_or_else(|| exit::bad_input(missing))
    }

    fn fleet(&self) -> Result<Fleet> {
        Fleet::load(&self.fleet_directory()?).map_err(exit::mistakes)
    }

    fn fleet_directory(&self) -> Result<FleetDirectory> {
        FleetDirectory::read(&self.fleet_root()?, &self.overrides)
    }
}

#[derive(Subcommand)]
enum Command {
    /// Try fleetd: a server and three local machines in a scratch folder, with no root and no hypervisor
    Dev(dev::Args),
    /// Run the server
    Server(Box<fleetd_daemon::config::Flags>),
    /// Start a fleet directory
    Init(init::Args),
    /// Find mistakes in the fleet directory, offline
    Check(check::Args),
    /// Even out the white space of fleet.yaml, vms/*.yaml and included files
    Fmt(commands::fmt::Args),
    /// Print the JSON Schema of fleet.yaml, for editors
    Schema,
    /// Declare, start, stop, rebuild, rename or forget a VM
    #[command(subcommand)]
    Vm(commands::vm::Command),
    /// Adopt VMs and networks that were made by hand or by Terraform
    Import(commands::import::Args),
    /// Test each site's connection, privileges, storages, bridges and templates, and show how notifications stand
    Doctor(commands::doctor::Args),
    /// List the fleet's revisions
    History,
    /// Show how the files of two revisions differ
    Diff(commands::history::DiffArgs),
    /// Move machines to an earlier revision's states and pillar, and run them; no VM changes
    Rollback(commands::rollback::Args),
    /// Show what `apply` would change, in VMs and on them
    Plan(commands::plan::Args),
    /// Show a machine's SLS files after Jinja, or a file as it would be written
    Render(commands::render::Args),
    /// Create and change VMs, apply their states, and wait until they are ready
    Apply(apply::Args),
    /// Make the directory the fleet's revision, without running anything
    Publish(apply::PublishArgs),
    /// Follow, pause, resume or abort what the server is rolling out
    #[command(subcommand)]
    Rollout(commands::rollout::Command),
    /// See the branch that the server follows, and approve its commits
    #[command(subcommand)]
    Git(commands::git::Command),
    /// Update packages, one machine after another, and restart those that need it
    Patch(commands::patch::Args),
    /// Restart machines in turn, each when the one before is back and well
    Reboot(commands::reboot::Args),
    /// Destroy VMs, with their snippets, keys and scrape targets
    Destroy(destroy::Args),
    /// Show each machine, from its VM to its scrape targets
    Status(status::Args),
    /// Run a function on machines, as `salt` does
    Call(call::Args),
    /// Run a command on machines, with live output
    Run(run::Args),
    /// List, show and cancel state runs, commands and scheduled jobs
    #[command(subcommand)]
    Jobs(jobs::Command),
    /// Show what changed on machines, when, and by which state, revision and person
    Changes(commands::changes::Args),
    /// List the enrolled machines
    Members,
    /// List services, the machines that have them, or their health checks
    #[command(subcommand)]
    Catalog(catalog::Command),
    /// Silence machines or services while you work on them
    #[command(subcommand)]
    Maintenance(commands::maintenance::Command),
    /// Print the fleet, and its sites' other VMs, as Ansible's dynamic inventory
    Inventory(commands::inventory::Args),
    /// Print the command that enrols an existing machine
    Join(join::Args),
    /// Give machines the agent that the server has, a batch at a time
    UpgradeAgents(commands::upgrade::Args),
    /// Edit the encrypted values in secrets.yaml
    Secret(secret::Args),
    /// Manage tokens for discovery, the API and the console
    #[command(subcommand)]
    Token(token::Command),
    /// See and end the sign-ins of people
    #[command(subcommand)]
    SignIns(commands::sign_ins::Command),
    /// Test the destinations under `notify:`, and see what they have got
    #[command(subcommand)]
    Notify(commands::notify::Command),
    /// Use a server over HTTPS from now on
    Login(commands::login::Args),
    /// End your sign-in at a server, or forget its token
    Logout {
        /// The server [default: that of the last login]
        url: Option<String>,
    },
    /// Show who did what
    Audit(commands::audit::Args),
    /// Save all that the server knows to a file, while it runs
    Backup(commands::backup::BackupArgs),
    /// Fill a store from a backup
    Restore(commands::restore::RestoreArgs),
    /// Go on with what is left of a store that the server refuses
    Salvage(commands::restore::SalvageArgs),
    /// Replace a key, with no machine to accept again
    #[command(subcommand)]
    Rotate(commands::rotate::Command),
    /// Show the server's keys and addresses
    Info,
    /// Print the script that makes a shell complete commands and flags
    Completions(commands::manuals::Args),
    /// Write the man pages and completions of all three programs
    #[command(hide = true)]
    Manuals { folder: PathBuf },
    /// One machine of `fleetd dev`
    #[command(hide = true)]
    LocalMachine { root: PathBuf },
    /// The process in which the server makes an offline plan
    #[command(hide = true, name = fleetd_daemon::WORKER_COMMAND)]
    OfflinePlanner,
}

/// The command lines of `fleetd`, `fleetd-key` and `fleetd-agent`.
pub fn programs() -> [clap::Command; 3] {
    [Fleetd::command(), keys::Args::command(), fleetd_agent::Flags::command()]
}

pub fn main() -> ExitCode {
    // `fleetd dev` links this one program under both names.
    if std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("fleetd-key")) {
        return key_main();
    }
    let Fleetd { command, context } = Fleetd::try_parse().unwrap_or_else(|error| usage::with_hint(error).exit());
    let context = &context;
    exit::report(
        context.out,
        match command {
            Command::LocalMachine { root } => return dev::local_machine(&root),
            Command::Server(flags) => on_server_runtime(server::run(*flags)),
            Command::Dev(args) => on_server_runtime(dev::run(context, args)),
            Command::Init(args) => block_on(init::run(context, args)),
            Command::Check(args) => with_compiler_stack(|| check::run(context, args)),
            Command::Fmt(args) => commands::fmt::run(context, args),
            Command::Schema => commands::schema::run(),
            Command::Vm(command) => commands::vm::run(context, command),
            Command::Import(args) => block_on(commands::import::run(context, args)),
            Command::Doctor(args) => block_on(commands::doctor::run(context, args)),
            Command::History => block_on(commands::history::list(context)),
            Command::Rollback(args) => block_on(commands::rollback::run(context, args)),
            Command::Call(args) if args.local.enabled => with_compiler_stack(|| local::run(context, args)),
            Command::Call(args) => block_on(call::run(context, args)),
            Command::Run(args) => block_on(run::run(context, args)),
            Command::Jobs(command) => block_on(jobs::run(context, command)),
            Command::Plan(args) => block_on(commands::plan::run(context, args)),
            Command::Render(args) => block_on(commands::render::run(context, args)),
            Command::OfflinePlanner => with_compiler_stack(|| Ok(fleetd_daemon::work_on_offline_plan()?)),
            Command::Apply(args) => block_on(apply::apply(context, args)),
            Command::Publish(args) => block_on(apply::publish(context, args)),
            Command::Rollout(command) => block_on(commands::rollout::run(context, command)),
            Command::Git(command) => block_on(commands::git::run(context, command)),
            Command::Patch(args) => block_on(commands::patch::run(context, args)),
            Command::Reboot(args) => block_on(commands::reboot::run(context, args)),
            Command::Changes(args) => block_on(commands::changes::run(context, args)),
            Command::Diff(args) => block_on(commands::history::diff(context, args)),
            Command::Destroy(args) => block_on(destroy::run(context, args)),
            Command::Status(args) => block_on(status::run(context, args)),
            Command::Members => block_on(catalog::members(context)),
            Command::Catalog(command) => block_on(catalog::run(context, command)),
            Command::Maintenance(command) => block_on(commands::maintenance::run(context, command)),
            Command::Inventory(args) => block_on(commands::inventory::run(context, args)),
            Command::Join(args) => block_on(join::run(context, args)),
            Command::UpgradeAgents(args) => block_on(commands::upgrade::run(context, args)),
            Command::Secret(args) => block_on(secret::run(context, args)),
            Command::Token(command) => block_on(token::run(context, command)),
            Command::Notify(command) => block_on(commands::notify::run(context, command)),
            Command::Login(args) => block_on(commands::login::login(context, args)),
            Command::Logout { url } => block_on(commands::login::logout(url)),
            Command::SignIns(command) => block_on(commands::sign_ins::run(context, command)),
            Command::Audit(args) => block_on(commands::audit::run(context, args)),
            Command::Backup(args) => block_on(commands::backup::back_up(context, args)),
            Command::Restore(args) => on_server_runtime(commands::restore::restore(context, args)),
            Command::Salvage(args) => on_server_runtime(commands::restore::salvage(context, args)),
            Command::Rotate(command) => block_on(commands::rotate::run(context, command)),
            Command::Info => block_on(info::run(context)),
            Command::Completions(args) => commands::manuals::completions(args),
            Command::Manuals { folder } => commands::manuals::write_all(&folder),
        },
    )
}

pub fn key_main() -> ExitCode {
    let args = keys::Args::parse();
    exit::report(args.out, block_on(keys::run(args)))
}

fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

fn on_server_runtime(command: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = fleetd_daemon::runtime()?;
    let outcome = runtime.block_on(command);
    runtime.shutdown_background();
    outcome
}

fn with_compiler_stack(command: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(fleetd_sls::STACK_SIZE).spawn_scoped(scope, command)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
