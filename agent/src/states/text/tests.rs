use serde_json::{Value, json};

use super::*;
use crate::arguments::Arguments;

type Change = fn(&str, Arguments<'_>) -> Result<String>;

#[track_caller]
fn check(change: Change, arguments: Value, old: &str, expected: &str) {
    let arguments = Arguments(arguments.as_object().unwrap());
    assert_eq!(change(old, arguments).unwrap(), expected, "{:?}", arguments.0);
    assert_eq!(change(expected, arguments).unwrap(), expected, "the second time, {:?}", arguments.0);
}

#[test]
fn text_that_is_only_part_of_a_line_does_not_count_as_present() {
    let arguments = json!({"pattern": "^PEERDNS=yes$", "repl": "PEERDNS=no", "append_if_not_found": true});
    check(patterns::replace, arguments.clone(), "IPV6_PEERDNS=no", "IPV6_PEERDNS=no\nPEERDNS=no\n");
    check(patterns::replace, arguments, "PEERDNS=yes\n", "PEERDNS=no\n");
    check(|old, _| Ok(blocks::append(old, &["a  b".into(), "c".into()], true)), json!({}), "a b\nxc", "a b\nxc\nc\n");
    check(|old, _| Ok(blocks::prepend(old, &["c".into()], false)), json!({}), "cx\n", "c\ncx\n");
    check(|old, _| Ok(blocks::prepend(old, &["c".into()], true)), json!({}), "x\nc\n", "c\nx\nc\n");
}

#[test]
fn patterns_follow_python() {
    check(
        patterns::replace,
        json!({"pattern": r"(?<=a=)(\d)$", "repl": r"<\1>", "flags": ["I", "M"]}),
        "A=1\nb=2\n",
        "A=<1>\nb=2\n",
    );
    check(patterns::comment, json!({"regex": "^bind"}), "bind a\n# bind b\n", "#bind a\n# bind b\n");
    check(patterns::uncomment, json!({"regex": "^bind"}), "#bind a\n# not bind\n", "bind a\n# not bind\n");
}

#[test]
fn a_line_goes_where_it_is_told() {
    for (arguments, expected) in [
        (json!({"mode": "ensure", "content": "x", "after": "b"}), "a\n  b\n  x\nc\n"),
        (json!({"mode": "ensure", "content": "x", "after": "a", "before": "c"}), "a\nx\nc\n"),
        (json!({"mode": "insert", "content": "x", "before": "^a"}), "x\na\n  b\nc\n"),
        (json!({"mode": "insert", "content": "x", "location": "end"}), "a\n  b\nc\nx\n"),
        (json!({"mode": "replace", "content": "b=1", "match": "b.*"}), "a\n  b=1\nc\n"),
        (json!({"mode": "delete", "match": "[ac]"}), "  b\n"),
    ] {
        check(lines::line, arguments, "a\n  b\nc\n", expected);
    }
    let arguments = json!({"key_values": {"Port": 22, "New": "yes"}, "separator": " ", "uncomment": "# ", "append_if_not_found": true});
    check(lines::key_values, arguments, "# Port 1\nPorts 2\n", "Port 22\nPorts 2\nNew yes\n");
}

#[test]
fn blocks_and_sections_keep_what_is_around_them() {
    let block: Change = |old, arguments| blocks::replace_between_markers(old, "new", arguments);
    let arguments = json!({"marker_start": "# <", "marker_end": "# >", "append_if_not_found": true});
    check(block, arguments.clone(), "a\n# <\nold\nold\n  # > end\nb\n", "a\n# <\nnew\n  # > end\nb\n");
    check(block, arguments, "a", "a\n# <\nnew\n# >\n");
    let options: Change =
        |old, arguments| ini::set_options(old, arguments.0["sections"].as_object().unwrap(), arguments);
    let arguments = json!({"sections": {"top": 1, "a": {"x": 1, "y": 2}, "c": {"x": 3}}});
    check(
        options,
        arguments,
        "[a]\n; x=0\nx=1\n\n[b]\ny=9\n",
        "top = 1\n[a]\n; x=0\nx=1\ny = 2\n\n[b]\ny=9\n\n[c]\nx = 3\n",
    );
}

#[test]
fn a_cron_job_is_known_by_its_identifier_and_keeps_its_random_minute() {
    let entry = |command: &str, minute: &str| crontab::Entry {
        identifier: "job".into(),
        command: command.into(),
        comment: Some("why".into()),
        schedule: [(None, minute.into())].into_iter().chain(vec![(Some("*".into()), String::new()); 4]).collect(),
        is_disabled: false,
    };
    let first = crontab::set("@reboot mine\n", &entry("old", "7")).unwrap();
    let second = crontab::set(&first, &entry("new", "30")).unwrap();
    assert_eq!(second, first.replace("old", "new"));
    assert!(
        second.starts_with("@reboot mine\n") && second.ends_with("# why SALT_CRON_IDENTIFIER:job\n7 * * * * new\n")
    );
    assert_eq!(crontab::remove(&second, "job", "").unwrap().lines().count(), 2);
}

#[test]
fn fuzzing_the_files_that_are_edited() {
    let arguments = json!({"pattern": "^a(.)", "regex": "^a", "repl": "\\1", "mode": "ensure", "content": "b = 2", "after": "a", "key": "a", "value": "2", "uncomment": "#"});
    let (arguments, sections) = (Arguments(arguments.as_object().unwrap()), json!({"s": {"a": 2}, "top": 1}));
    let (sections, schedule) = (sections.as_object().unwrap(), vec![(None, "*".into()); 5]);
    let entry =
        crontab::Entry { identifier: "x".into(), command: "ls".into(), comment: None, schedule, is_disabled: false };
    let samples = [
        "; c\n[s]\n  a = 1\r\n#a=3\n#-- start managed zone --\nx\n#-- end managed zone --\n",
        "A=1\n# Lines below here are managed by Salt, do not edit\n# c SALT_CRON_IDENTIFIER:x\n#DISABLED#1 * * * * ls\n@daily y\n",
    ];
    let changes: [Change; 5] =
        [patterns::replace, patterns::comment, patterns::uncomment, lines::line, lines::key_values];
    fleetd_fuzz::texts(&samples, |old| {
        let _ = (changes.map(|change| change(old, arguments)), blocks::replace_between_markers(old, "y", arguments));
        let _ = (blocks::append(old, &["a b".into()], true), blocks::prepend(old, &["a".into()], true));
        let _ = (ini::set_options(old, sections, arguments), ini::remove_options(old, sections, "="));
        let _ = (crontab::remove(old, "x", "ls"), crontab::set_variable(old, "A", Some("2")));
        crontab::set(old, &entry).is_ok()
    });
}
