//! Jobs and revisions can be read whole, and their counts are right.

use serde_json::json;

use super::Reader;
use crate::harness::{TestFleet, http, write};

fn last_job(fleet: &TestFleet) -> String {
    fleet.json(&["jobs", "list"]).as_array().unwrap().last().unwrap()["id"].as_str().unwrap().into()
}

#[test]
fn long_output_has_a_notice_and_a_download_that_a_viewer_does_not_get() {
    let fleet = TestFleet::start();
    let _agent = fleet.join("a");
    fleet.ok(&["run", "a", "--", "seq 30000; printf 'oops\\033' >&2"]);
    let (page, operator) = (format!("/jobs/{}", last_job(&fleet)), Reader::new(&fleet, "operator"));
    let shown = operator.sees(&page, &["This is too long to show in full.", "more characters are not shown]"]);
    assert!(!shown.contains("29999"));

    let download = operator.link(&page, "Download the whole result");
    let file = operator.web.page(&format!("{}{download}", fleet.url()), &operator.login);
    let numbers: String = (1..=30_000).map(|number| format!("{number}\n")).collect();
    assert!(file.body == format!("{numbers}--- stderr\noops\\u{{1b}}\n--- exit 0\n"));
    assert!(file.head.contains("content-disposition: attachment") && file.head.contains("text/plain"), "{}", file.head);
    assert_eq!(Reader::new(&fleet, "viewer").html(&download), "<only operators see this>\n--- exit 0\n");
}

#[test]
fn a_long_command_can_be_read_whole_in_its_job_and_in_the_audit_log() {
    let fleet = TestFleet::start();
    let _agent = fleet.join("a");
    let command = format!("echo `true` {}the-end >/dev/null", "word ".repeat(16_000));
    fleet.ok(&["run", "a", "--", &command]);
    let (job, operator) = (last_job(&fleet), Reader::new(&fleet, "operator"));
    for page in [format!("/jobs/{job}"), "/audit?q=the-end".into()] {
        operator.sees(&page, &[&command]);
    }
    assert!(!operator.html("/jobs").contains("the-end"), "a list stays short");
    fleet.ok(&["jobs", "show", &job]).says(&command);
    fleet.ok(&["audit", "the-end"]).says(&command);
    assert!(fleet.jobs_of("a", "call")[0].to_string().len() < 2000, "each machine's history has only its start");
    assert!(!Reader::new(&fleet, "viewer").html("/audit").contains("word word"));
}

#[test]
fn machines_that_a_batch_skipped_are_counted_apart() {
    let fleet = TestFleet::start();
    let agents = ["a", "b", "c", "d"].map(|id| fleet.join(id));
    write(&agents[1].path("broken"), "");
    fleet.run(&["run", "--batch=1", "*", "--", "test ! -e broken"]).exits(1);
    let (job, viewer) = (last_job(&fleet), Reader::new(&fleet, "viewer"));
    for page in ["/jobs".into(), format!("/jobs/{job}")] {
        viewer.sees(&page, &["1 succeeded, 1 failed, 2 skipped"]);
    }
    fleet.run(&["jobs", "show", &job]).exits(1).says("1 succeeded, 1 failed, 2 skipped");
    fleet.ok(&["jobs", "list"]).says("1/4, 2 skipped");
    let listed = &fleet.json(&["jobs", "list"])[0];
    assert_eq!(json!([listed["succeeded"], listed["failed"], listed["skipped"]]), json!([1, 1, 2]));
    let metrics = http::get(fleet.address, "/metrics", "").body;
    assert!(metrics.contains("{result=\"failure\"} 1\n") && metrics.contains("{result=\"skipped\"} 2\n"), "{metrics}");
}

#[test]
fn history_has_each_revisions_message_author_diff_and_machines() {
    let fleet = TestFleet::start();
    let _agents = ["a", "b"].map(|id| fleet.join(id));
    fleet.write_states("/motd: {file.managed: [contents: one]}");
    fleet.ok(&["apply", "-y", "-m", "Say one"]);
    fleet.write_states("/motd: {file.managed: [contents: two]}");
    fleet.ok(&["apply", "-y", "b", "-m", "Say two"]);
    let (operator, author) = (Reader::new(&fleet, "operator"), fleet.json(&["history"])[0]["author"].take());
    let by = format!("by {}", author.as_str().unwrap());
    operator.sees("/history", &["Say two 1 machine 1 machine", "Say one 1 machine 1 machine", &by]);
    operator.sees(&operator.link("/history", "Diff"), &["+/motd: {file.managed: [contents: two]}"]);
    assert_eq!(operator.rows(&operator.link("/history", "1 machine"), "machine"), ["b"]);
    assert_eq!(operator.rows("/?show=applied:1", "machine"), ["a"]);
}
