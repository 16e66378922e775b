//! A viewer sees outcomes and the ids of states, and no content, whichever way they ask.

use serde_json::Value;

use crate::harness::https::Web;
use crate::harness::{TestFleet, column, write};

/// It is no secret of fleetd's, so no masking hides it.
const CONTENT: &str = "plain-password";

/// The content is in a diff, a command, its output, a failure, a call's arguments, a schedule and a compile's mistake.
fn fleet_with_content_everywhere() -> TestFleet {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    write(&agent.path("config"), "old\n");
    let schedule = format!("nightly: {{cron: '0 3 29 2 *', target: '*', run: 'echo {CONTENT}'}}");
    fleet.write("fleet.yaml", format!("hosts: {{a: {{pillar: {{password: {CONTENT}}}}}}}\nschedules: {{{schedule}}}"));
    fleet.write("states/broken.sls", "a: [{{ pillar.password }}");
    fleet.write_states(
        "/config: {file.managed: [contents_pillar: password]}\n\
         migrate: {cmd.run: [names: ['echo {{ pillar.password }}', 'echo {{ pillar.password }} >&2; exit 3']]}",
    );
    fleet.run(&["apply", "-y"]).exits(1).says(CONTENT);
    fleet.run(&["call", "a", "state.apply", "broken"]).says(CONTENT);
    fleet.run(&["run", "--batch=1", "a", "--", &format!("echo {CONTENT} >&2; exit 4")]).says(CONTENT);
    fleet
}

#[test]
fn only_an_operator_sees_arguments_output_diffs_and_reasons() {
    let (fleet, web) = (fleet_with_content_everywhere(), Web::new());
    let ids = |command: &[&str]| -> Vec<String> {
        let ids = column(&fleet.json(command), "id");
        ids.as_array().unwrap().iter().map(|id| id.to_string().replace('"', "")).collect()
    };
    let mut with_content =
        ["/v1/status", "/v1/jobs", "/v1/rollouts", "/v1/changes?target=a", "/v1/schedules", "/v1/audit"]
            .map(String::from)
            .to_vec();
    with_content.extend(["/", "/machines/a", "/jobs", "/rollouts", "/schedules", "/audit"].map(String::from));
    let jobs = ids(&["jobs", "list", "--machine=a"]);
    for prefix in ["/v1", ""] {
        with_content.extend(jobs[jobs.len() - 3..].iter().map(|id| format!("{prefix}/jobs/{id}?machine=a")));
        with_content.extend(ids(&["rollout", "list"]).iter().map(|id| format!("{prefix}/rollouts/{id}")));
    }

    with_content.extend(jobs[jobs.len() - 3..].iter().map(|id| format!("/jobs/{id}/output?machine=a")));

    let reader = |role: &str| {
        let token = fleet.api_token(role, role);
        let (login, bearer) = (web.sign_in(&fleet, &token).unwrap(), format!("Bearer {token}"));
        let (web, url) = (&web, fleet.url());
        move |path: &str| {
            let headers = [("authorization", &*bearer), ("cookie", &login.cookie)];
            let answer = web.send("GET", &format!("{url}{path}"), &headers, "");
            assert_eq!(answer.status, 200, "{path}: {answer:?}");
            answer.body
        }
    };
    let (operator, viewer) = (reader("operator"), reader("viewer"));
    for path in &with_content {
        assert!(operator(path).contains(CONTENT), "{path} has nothing to hide: {}", operator(path));
        assert!(!viewer(path).contains(CONTENT), "{path}: {}", viewer(path));
    }
    for path in ["/history", "/server", "/v1/members", "/v1/inventory", "/v1/revisions", "/metrics"] {
        assert!(!viewer(path).contains(CONTENT), "{path}: {}", viewer(path));
    }

    // A search must not confirm a guess.
    let json = |body: String| serde_json::from_str::<Value>(&body).unwrap();
    let found = |body| json(body)["entries"].as_array().unwrap().len();
    let search = format!("/v1/audit?search={CONTENT}");
    assert_eq!((found(operator(&search)), found(viewer(&search))), (1, 0));
    assert!(!viewer(&format!("/jobs?q={CONTENT}")).contains("cmd.run"));

    let run = json(viewer(&format!("/v1/jobs/{}", jobs[jobs.len() - 3])));
    let states = &run["results"]["a"]["states"];
    assert_eq!(column(states, "__id__"), serde_json::json!(["/config", "migrate", "migrate"]));
    assert_eq!(column(states, "result"), serde_json::json!([true, true, false]));
    assert!(viewer("/v1/status").contains("cmd.run migrate: <only operators see this>"));
    assert!(viewer(&format!("/v1/jobs/{}", jobs[jobs.len() - 1])).contains("\"retcode\":4"));
}
