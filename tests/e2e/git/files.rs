//! What the server reads of a commit, and where its token goes.

use std::os::unix::fs::symlink;

use serde_json::json;

use super::push;
use crate::harness::git::{GitHost, commit_in, git_in};
use crate::harness::{TestFleet, write, write_program};

/// Makes a repository with one state file, and adds it to the fleet's at `path`.
fn add_submodule(fleet: &TestFleet, host: &GitHost, repository: &str, path: &str, url: &str) {
    let folder = fleet.path(repository);
    write(&folder.join("init.sls"), format!("/{repository}: file.managed"));
    host.create(repository, &folder);
    commit_in(&folder, "Start");
    git_in(&folder, &["push", "--quiet", "origin", "main"]);
    fleet.git(&["submodule", "add", "--quiet", "--name", repository, host.path(repository).to_str().unwrap(), path]);
    set_url(fleet, repository, url);
}

fn set_url(fleet: &TestFleet, submodule: &str, url: &str) {
    fleet.git(&["config", "--file", ".gitmodules", &format!("submodule.{submodule}.url"), url]);
}

#[test]
fn a_commit_with_submodules_is_read_as_the_cli_reads_it_and_the_token_stays_with_its_host() {
    let (host, other) = (GitHost::start(), GitHost::start());
    let fleet = &host.followed_by_server(json!({"git-folder": "ops", "git-var-file": "prod.yaml"}));
    std::fs::remove_file(fleet.path("fleet/fleet.yaml")).unwrap();
    fleet.write("ops/fleet.yaml", "vars: {env: lab}\nfleet: {name: '${env}', roots: {states: [states, ../formulas]}}");
    fleet.write("ops/prod.yaml", "env: prod");
    fleet.write("ops/states/top.sls", "base: {'*': [private, public]}");
    fleet.write("ops/states/top.sls~", "an editor's");
    write_program(&fleet.path("fleet/ops/states/tool"), "true");
    symlink("tool", fleet.path("fleet/ops/states/link")).unwrap();
    add_submodule(fleet, &host, "private", "formulas/private", "../private");
    add_submodule(fleet, &other, "public", "formulas/public", &other.url("public"));

    let agent = fleet.join("a");
    push(fleet, "Start").exits(0).says("waits for approval");
    fleet.ok(&["git", "approve", "-y"]);
    assert!(agent.path("private").exists() && agent.path("public").exists());
    fleet.ok(&["-C", "ops", "publish", "--var-file", "ops/prod.yaml"]).says("Published revision 1 ");

    add_submodule(fleet, &other, "closed", "formulas/closed", &other.url("closed"));
    push(fleet, "Name another host").exits(1).says("the submodule formulas/closed").says("the host wants a login");
    for (url, refusal) in
        [(other.path("closed").to_str().unwrap(), "not the URL"), ("git@localhost:closed", "no ssh key")]
    {
        set_url(fleet, "closed", url);
        push(fleet, "Name it another way").exits(1).says(refusal);
    }
    host.state.lock().unwrap().moved_to = Some(other.url(""));
    fleet.run(&["git", "fetch"]).exits(1).says("the host wants a login");
    assert!(!other.state.lock().unwrap().has_seen_login);
}

#[test]
fn no_link_or_path_of_a_commit_leads_out_of_its_checkout() {
    let host = GitHost::start();
    let fleet = &host.followed_by_server(json!({}));
    let (folder, file) = (fleet.place("outside"), fleet.place("outside/own.yaml"));
    write(file.as_ref(), "only-the-server-has-this: 1");
    let is_refused =
        |text: &str| push(fleet, text).exits(1).says(text).never_says("only-the-server").never_says("data/git");

    for text in [
        format!("include: ['{file}']"),
        "include: [../../../outside/own.yaml]".into(),
        format!("fleet: {{roots: {{pillar: ['{folder}']}}}}"),
        format!("hosts: {{a: {{ansible: {{playbook: '{file}'}}}}}}"),
    ] {
        fleet.write("fleet.yaml", text);
        is_refused("leads out of the repository");
    }
    fleet.write("fleet.yaml", "fleet: {name: test}");
    for (name, target) in [("states", &folder), ("vms", &folder), ("secrets.yaml", &file)] {
        symlink(target, fleet.path("fleet").join(name)).unwrap();
        is_refused(&format!("{name} leads out of the repository"));
        std::fs::remove_file(fleet.path("fleet").join(name)).unwrap();
    }

    fleet.write("states/big.tar", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n");
    is_refused("states/big.tar is in Git LFS");
    fleet.git(&["rm", "--quiet", "states/big.tar"]);
    symlink(&file, fleet.path("fleet/unread")).unwrap();
    push(fleet, "A link that nothing reads").exits(0);
    fleet.git(&["rm", "--quiet", "fleet.yaml"]);
    is_refused("check git-folder");
}
