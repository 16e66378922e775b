//! `fleetd dev`: the whole path, from plan to scrape target, with machines that are processes.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use clap::Parser;
use fleetd_daemon::Running;
use fleetd_daemon::api::{
    ApplyRequest, KeyAction, KeyState, MemberState, Role, ServiceFilter, Stage, TargetGroup, TokenLife, TokenRequest,
    routes,
};
use fleetd_daemon::config::{Config, HTTPS_PORT, user_socket};
use fleetd_shared::address::DEFAULT_PORT;
use fleetd_shared::secret::Secret;
use fleetd_shared::text::shell_quote;
use fleetd_shared::{logging, process};
use landlock::{ABI, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, path_beneath_rules};

use super::init::{example, write_files};
use super::{apply, keys};
use crate::Context;
use crate::client::Client;
use crate::client::choice::Address;
use crate::dev_fleet::DevFleet;
use crate::exit::bad_input;
use crate::output::{self, progress, table};
use crate::watch::rollout::Watcher;

const EXAMPLE: &[(&str, &str)] = example!("dev":
    "fleet.yaml", "states/top.sls", "states/metrics.sls", "states/motd/init.sls", "states/motd/motd.jinja", "pillar/top.sls", "pillar/common.sls"
);
const START_TIME: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    /// Accept the waiting key, run to the end, print the scrape targets and exit
    #[arg(long)]
    once: bool,
    /// After it has stopped, let commands that name no server go to your usual one again
    #[arg(long, conflicts_with = "once")]
    forget: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    if args.forget {
        return forget();
    }
    logging::init(log::LevelFilter::Warn);
    let stop = process::stop_signal()?;
    let scratch = tempfile::Builder::new().prefix("fleetd-dev-").tempdir()?;
    let folder = scratch.path();
    write_files(&folder.join("fleet"), EXAMPLE)?;
    let usual = SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT));
    let is_free = !args.once
        && TcpListener::bind(usual).is_ok()
        && UdpSocket::bind(usual).is_ok()
        && TcpListener::bind((usual.ip(), HTTPS_PORT)).is_ok();
    let config = Config {
        data_dir: folder.join("server"),
        listen: SocketAddr::new(usual.ip(), if is_free { DEFAULT_PORT } else { 0 }),
        https: SocketAddr::new(usual.ip(), if is_free { HTTPS_PORT } else { 0 }),
        store: None,
        own_certificate: None,
        oidc: None,
        backups: None,
        git: None,
        socket: if args.once { folder.join("dev.sock") } else { user_socket("dev")? },
        consul: None,
        agent_dir: folder.into(),
        local_machines: Some(folder.join("machines")),
    };
    let socket = config.socket.clone();
    let context = Context {
        server: Some(socket.clone()),
        directory: Some(folder.join("fleet")),
        out: context.out,
        other_fleet: context.other_fleet,
        overrides: context.overrides.clone(),
    };
    let server = fleetd_daemon::start(config).await?;

    let show = async {
        if !args.once {
            remember(folder, &socket)?;
        }
        let client = Client::on_socket(socket.clone())?;
        bring_up(&context, &client, args.once).await?;
        if args.once {
            let row = |TargetGroup { targets: [target], labels }: &TargetGroup| {
                [target.clone(), labels["job"].clone(), labels["node"].clone()]
            };
            context.out.print(&client.call(routes::DISCOVER_SERVICES, &ServiceFilter::default()).await?, |groups| {
                table(["TARGET", "JOB", "NODE"], groups.iter().map(row))
            });
            return Ok(());
        }
        let request = TokenRequest { name: "dev".into(), role: Role::Admin, scope: None, life: TokenLife::default() };
        let token = client.call(routes::CREATE_TOKEN, &request).await?.token.unwrap_or_else(|| Secret::new(""));
        output::data(&what_next(folder, &socket, &server, token.expose())?);
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = show => outcome,
        () = stop => Ok(()),
    };
    server.stop().await;
    outcome
}

/// From now on, a command that names no server goes to this one or to none.
fn remember(folder: &Path, socket: &Path) -> Result<()> {
    let server = Address::Socket(socket.into());
    if let Err(error) = (DevFleet { server, folder: Some(folder.canonicalize()?), logins: Vec::new() }).save() {
        progress(&format!("warning: {error:#}; without FLEETD_SERVER, commands may go to another server"));
    }
    Ok(())
}

fn forget() -> Result<()> {
    if DevFleet::running_here().is_some() {
        return Err(bad_input("`fleetd dev` is still running; stop it first, with Ctrl-C in its terminal"));
    }
    DevFleet::forget()?;
    progress("Commands go to a server that runs here again, or else to that of your last login.");
    Ok(())
}

/// Applies the example, and waits until only a person could take it further.
async fn bring_up(context: &Context, client: &Client, accept: bool) -> Result<()> {
    let change = apply::send_directory(context, client, apply::Scope::default()).await?;
    let plan = client.call(routes::PLAN, &change).await?;
    progress(&output::plan::text(&plan));
    let published = client.call(routes::APPLY, &ApplyRequest::of(change, &plan)).await?;
    let rollout = published.rollout.context("the server started no rollout")?;

    let mut watcher = Watcher::new(client, rollout, None);
    let mut seen = watcher.next(None).await?;
    while !seen.succeeded() {
        if let Some(why) = output::rollout::why_stopped(seen.rollout()) {
            bail!("the example did not converge. {why}");
        }
        let waiting_for_key = seen.statuses.values().filter(|machine| machine.stage == Stage::WaitingForKey).count();
        let unfinished = seen.details.machines.iter().filter(|member| member.state != MemberState::Done).count();
        if waiting_for_key > 0 && accept {
            let mut pending = client.call(routes::KEYS, ()).await?;
            pending.retain(|key| key.state == KeyState::Pending);
            keys::change(client, KeyAction::Accept, &pending, false).await?;
        } else if waiting_for_key > 0 && waiting_for_key == unfinished {
            return Ok(());
        }
        ensure!(watcher.lines.elapsed() < START_TIME, "the local machines did not come up in time");
        seen = watcher.next(Some(&seen)).await?;
    }
    Ok(())
}

/// `cargo run` builds only this program, so it is linked under both of its names.
fn what_next(folder: &Path, socket: &Path, server: &Running, token: &str) -> Result<String> {
    let (address, https) = (server.address(), server.https_address());
    std::fs::create_dir(folder.join("bin"))?;
    for name in ["fleetd", "fleetd-key"] {
        std::os::unix::fs::symlink(std::env::current_exe()?, folder.join("bin").join(name))?;
    }
    let (folder, socket) = (folder.to_string_lossy(), socket.to_string_lossy());
    let (folder, socket) = (shell_quote(&folder), shell_quote(&socket));
    Ok(format!(
        "
Two machines are ready, and one waits for you. In another terminal, try:

  cd {folder}/fleet
  export PATH={folder}/bin:$PATH FLEETD_SERVER={socket}
  fleetd-key accept db-01
  fleetd status
  fleetd call '*' cmd.run 'cat etc/motd'
  echo 'greeting: Hello.' >pillar/common.sls && fleetd apply
  curl http://{address}/sd

Then make a typo that every machine would get. The first one fails its health check and is put back, and the others are
never touched:

  sed -i.good s,/metrics,/metircs, states/metrics.sls && fleetd apply -y
  fleetd rollout show
  mv states/metrics.sls.good states/metrics.sls && fleetd apply -y

The console is at https://{https}, with a self-made certificate. Sign in with {token}

To have Prometheus scrape them, add this under scrape_configs:

  - job_name: fleet
    http_sd_configs:
      - url: http://{address}/sd

Ctrl-C stops everything and removes {folder}.
Commands that name no server then go nowhere, until you run `fleetd dev --forget` or `fleetd login`."
    ))
}

/// One machine: an agent whose `/` is a folder. It ends with the `fleetd dev` that holds its standard input.
pub fn local_machine(root: &Path) -> ExitCode {
    if !confine(root).unwrap_or(false) {
        progress(
            "warning: this kernel lacks Landlock, so commands that you run on this machine can write outside its folder",
        );
    }
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        let _ = nix::sys::signal::kill(nix::unistd::Pid::this(), nix::sys::signal::SIGTERM);
    });
    let words = ["fleetd-agent".into(), "--config-dir".into(), root.join("etc/fleetd").into_os_string()];
    fleetd_agent::main(fleetd_agent::Flags::parse_from(words), Some(root.into()))
}

/// File states stay inside the folder by themselves. For commands, the kernel must see to it.
fn confine(root: &Path) -> Result<bool, landlock::RulesetError> {
    let writing = AccessFs::from_write(ABI::V3);
    let allowed = path_beneath_rules([root, Path::new("/dev/null")], writing);
    let status = Ruleset::default().handle_access(writing)?.create()?.add_rules(allowed)?.restrict_self()?;
    Ok(status.ruleset != RulesetStatus::NotEnforced)
}
