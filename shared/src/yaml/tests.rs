use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

fn read(text: &str) -> Result<Node, Diagnostic> {
    parse(&Source::new("f.yaml", text))
}

#[test]
fn scalars_mean_what_they_mean_to_salt() {
    let text = "[0644, 010, 089, 0o17, 0x1F, 1_000, 1.10, 1e3, 1.0e+3, 22:22, 80:80, yes, Off, y, ~, None, 2026-01-02, \
                '1', !!str 2, -5, .5, 1.2.3, 0]";
    let expected = json!([
        644,
        10,
        "089",
        "0o17",
        31,
        1000,
        1.1,
        "1e3",
        1000.0,
        1342,
        "80:80",
        true,
        false,
        "y",
        null,
        "None",
        "2026-01-02",
        "1",
        "2",
        -5,
        0.5,
        "1.2.3",
        0
    ]);
    assert_eq!(read(text).unwrap().to_json(), expected);
}

#[test]
fn own_keys_beat_merged_ones_and_earlier_merges_beat_later() {
    let node = read("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {<<: [*a, *b], x: 3}").unwrap();
    assert_eq!(node.to_json()["c"], json!({"x": 3, "y": 1, "z": 2}));
}

#[test]
fn mistakes_have_a_place_and_a_hint() {
    for (text, line, hint) in [
        ("a: 1\nb: 2\na: 3", 3, "f.yaml:1"),
        ("a:\n\tb: 1", 2, "tabs"),
        ("base:\n  *: [a]", 2, "quotes"),
        ("a: 1\n---\nb: 2", 3, "---"),
        ("a: [1\n\n", 1, "brackets"),
    ] {
        let error = read(text).unwrap_err();
        assert_eq!(error.place.as_ref().unwrap().line, line, "{error}");
        assert!(error.hint.as_ref().unwrap().contains(hint), "{error}");
    }
}

#[test]
fn aliases_cannot_multiply_or_deepen_past_the_limits() {
    let chain = |links: usize, item: &dyn Fn(usize) -> String| {
        (1..links).fold("a0: &a0 [x]\n".to_owned(), |text, i| format!("{text}a{i}: &a{i} [{}]\n", item(i - 1)))
    };
    let wide = chain(12, &|i| vec![format!("*a{i}"); 9].join(", "));
    assert!(read(&wide).unwrap_err().message.contains("grows past the limit"));
    let deep = chain(200, &|i| format!("*a{i}"));
    assert!(read(&deep).unwrap_err().message.contains("nests deeper"));
}

fn any_json() -> impl Strategy<Value = Value> {
    let text = "[ -~\n\t\u{85}é]{0,12}|yes|0644|1:30";
    let leaf = prop_oneof![text.prop_map(Value::from), any::<i32>().prop_map(Value::from), Just(Value::Null)];
    leaf.prop_recursive(3, 16, 4, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((text, inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn what_is_emitted_reads_back_the_same(value in any_json()) {
        let text = emit(&Node::from_json(&value));
        prop_assert_eq!(read(&text).unwrap().to_json(), value, "{}", text);
    }

    #[test]
    fn any_text_parses_or_gets_a_place(text in "[-a1:#&*!|>\\[\\]{},'\"<\n\t é]{0,40}") {
        if let Err(error) = read(&text) {
            prop_assert!(error.to_string().contains("f.yaml:"));
        }
    }
}

#[test]
fn a_semicolon_in_a_value_does_not_end_the_cause() {
    let node = read("5m; 10m").unwrap();
    let mistake = node.read(crate::units::parse_duration).unwrap_err();
    assert_eq!(mistake.message, "`5m; 10m` is not a duration");
    assert_eq!(mistake.hint.as_deref(), Some("write it like 30s, 5m or 1h30m"));
}
