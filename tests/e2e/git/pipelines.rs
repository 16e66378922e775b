//! The checkouts that pipelines make, and those of operators who really are behind.

use super::write_version;
use crate::harness::git::git_in;
use crate::harness::{Ran, TestFleet};

/// A repository whose first commit is published.
fn published_repository() -> TestFleet {
    let fleet = TestFleet::start();
    fleet.write("fleet.yaml", "fleet: {name: test}\nhosts: {canary: {}, other: {}}");
    fleet.git(&["init", "--quiet"]);
    commit_version(&fleet, "1");
    fleet.ok(&["publish"]);
    fleet
}

fn commit_version(fleet: &TestFleet, version: &str) -> String {
    write_version(fleet, version);
    fleet.commit(version)
}

/// One commit without its history, detached, as a pipeline's checkout step makes it.
fn check_out(fleet: &TestFleet, commit: &str) -> String {
    let folder = tempfile::tempdir_in(fleet.path("")).unwrap().keep();
    git_in(&folder, &["init", "--quiet"]);
    git_in(&folder, &["fetch", "--quiet", "--depth=1", &format!("file://{}", fleet.place("fleet")), commit]);
    git_in(&folder, &["checkout", "--quiet", "--detach", "FETCH_HEAD"]);
    folder.display().to_string()
}

fn publish_in_pipeline(fleet: &TestFleet, commit: &str, reference: &str, target: &[&str]) -> Ran {
    let mut command = fleet.command(&fleet.program, &["-C", &check_out(fleet, commit), "publish"]);
    Ran::of(command.args(target).env("GITHUB_REF", reference), "")
}

#[test]
fn a_shallow_detached_checkout_is_refused_only_if_it_is_behind() {
    let fleet = published_repository();
    let publish = |commit: &str| fleet.run(&["-C", &check_out(&fleet, commit), "publish"]);
    let [second, _, fourth, fifth] = ["2", "3", "4", "5"].map(|version| commit_version(&fleet, version));
    publish(&second).exits(0);
    publish(&fifth).exits(0);
    assert_eq!(fleet.json(&["history"])[0]["commit"], fifth);
    for earlier in [&second, &fourth] {
        publish(earlier).exits(2).says("pull first");
    }
}

#[test]
fn a_canary_that_is_squashed_or_dropped_does_not_lock_the_main_branch_out() {
    let fleet = published_repository();
    git_in(&fleet.path(""), &["clone", "--quiet", "fleet", "colleague"]);
    let colleague = fleet.place("colleague");

    fleet.git(&["switch", "--quiet", "--create", "dropped"]);
    commit_version(&fleet, "dropped");
    fleet.ok(&["publish", "canary"]);
    fleet.git(&["switch", "--quiet", "main"]);
    fleet.ok(&["-C", &colleague, "publish"]);

    for (branch, target) in [("on-one", &["canary"][..]), ("on-all", &[])] {
        fleet.git(&["switch", "--quiet", "--create", branch]);
        publish_in_pipeline(&fleet, &commit_version(&fleet, branch), "refs/pull/1/merge", target).exits(0);
        fleet.git(&["switch", "--quiet", "main"]);
        fleet.git(&["merge", "--quiet", "--squash", branch]);
        publish_in_pipeline(&fleet, &fleet.commit("Squashed"), "refs/heads/main", &[]).exits(0);
    }

    // A later canary does not hide that the colleague lacks those.
    fleet.git(&["switch", "--quiet", "--create", "merged"]);
    commit_version(&fleet, "merged");
    fleet.ok(&["publish", "canary"]);
    fleet.run(&["-C", &colleague, "publish"]).exits(2).says("pull first");
    git_in(colleague.as_ref(), &["pull", "--quiet"]);

    // The same commit, once it is on the main branch, is no longer a trial.
    fleet.git(&["switch", "--quiet", "main"]);
    fleet.git(&["merge", "--quiet", "--ff-only", "merged"]);
    fleet.ok(&["publish"]);
    fleet.run(&["-C", &colleague, "publish"]).exits(2).says("pull first");
}
