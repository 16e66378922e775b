//! A domain that the real program of 0.1.0 made.

use super::Host;
use crate::harness::{FLEETD, TestFleet};
use crate::lab::first_release::released;

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_its_domain_has_an_empty_plan_and_is_rebuilt_in_place() {
    let mut host =
        Host::beside(TestFleet::start_after(|fleet| fleet.program = released("fleetd").display().to_string()));
    host.declare("a: {profile: bare, power: stopped, disks: {data: 8MiB}}");
    host.fleet.apply();
    host.fill("a", "vda", 1);
    host.fill("a", "vdb", 2);
    let identity = host.identity("a");

    host.fleet.server.take().unwrap().terminate();
    host.fleet.program = FLEETD.into();
    host.fleet.start_server();
    host.is_quiet();
    for _ in 0..2 {
        host.fleet.ok(&["vm", "rebuild", "-y", "a"]);
        assert_eq!(
            (host.identity("a"), host.volumes()),
            (identity.clone(), "cidata.iso empty vda.qcow2 vdb.qcow2".into())
        );
    }
    host.holds("a", "vda", 0);
    host.holds("a", "vdb", 2);
    host.is_quiet();
    host.fleet.ok(&["destroy", "-y", "a"]);
    assert_eq!((host.domains(), host.volumes()), (Vec::new(), "empty".into()));
}
