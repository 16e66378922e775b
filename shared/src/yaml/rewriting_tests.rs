use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Change, Node, edit, format, parse_with_references};
use crate::diagnostic::Source;

fn tree(text: &str) -> Node {
    parse_with_references(&Source::new("f", text)).unwrap()
}

/// `a.b=1` sets, `a.b>c` renames, and `a.b` removes.
fn edited(text: &str, order: &str) -> Result<String, String> {
    let (path, argument) = order.split_once(['=', '>']).unwrap_or((order, ""));
    let value = tree(argument);
    let change = match order[path.len()..].chars().next() {
        Some('=') => Change::Set(&value),
        Some(_) => Change::Rename(argument),
        None => Change::Remove,
    };
    edit(&Source::new("f", text), &path.split('.').collect::<Vec<_>>(), change).map_err(|mistake| mistake.one_line())
}

fn formatted(text: &str) -> String {
    format(&Source::new("f", text)).unwrap_or_else(|mistake| panic!("{mistake}\n{text}"))
}

#[test]
fn an_edit_touches_only_its_entry() {
    for (before, order, after) in [
        ("", "v.a={x: 1}", "v:\n  a: {x: 1}\n"),
        ("n: 1", "v.a={}", "n: 1\nv:\n  a: {}"),
        ("v: {} # c\nn: 1\n", "v.a.x=1", "v: # c\n  a: {x: 1}\nn: 1\n"),
        ("v:\n  a: {m:   ${m}} # c\n", "v.a.m=2 GB", "v:\n  a: {m:   2 GB} # c\n"),
        ("v:\n  a: { é: 1 }\n", "v.a.p.r=a,b", "v:\n  a: { é: 1, p: {r: \"a,b\"} }\n"),
        ("v:\n    a:\n        x: 1\n# c\n", "v.b={x: [1]}", "v:\n    a:\n        x: 1\n    b:\n        x: [1]\n# c\n"),
        ("v:\n  t: # c\n  - a\n  - b\n  u: 1\n", "v.t=[!secret s]", "v:\n  t: [!secret s] # c\n  u: 1\n"),
        ("v:\n  s: |+\n    # text\n\nn: 1\n", "v.t=''", "v:\n  s: |+\n    # text\n\n  t: \"\"\nn: 1\n"),
        ("v: {\n  a: 1 # c\n}\n", "v.b=2", "v: {\n  a: 1, # c\n  b: 2\n}\n"),
        ("v: {\n  a: 1, # c\n  b: 2\n}\n", "v.b", "v: {\n  a: 1 # c\n}\n"),
        ("v: {a: 1, b: 2}\n", "v.a", "v: {b: 2}\n"),
        ("v: {a: 1, b: 2}\n", "v.b", "v: {a: 1}\n"),
        ("v: # c\n  # d\n  a: 1 # gone\nn: 1\n", "v.a", "v: {} # c\n  # d\nn: 1\n"),
        ("v:\n  'a': 1 # c\n", "v.a>b", "v:\n  b: 1 # c\n"),
    ] {
        assert_eq!(edited(before, order).as_deref(), Ok(after), "{order}");
    }
}

#[test]
fn an_edit_that_would_spread_or_has_no_place_is_refused() {
    for (text, order, cause) in [
        ("v:\n  a: &x {m: 1}\n  b: *x\n", "v.a.m=2", "f:2: `v.a.m` cannot be changed here"),
        ("v:\n  a: &x {m: 1, n: 1}\n  b: *x\n", "v.b.m=2", "cannot be changed here"),
        ("v:\n  a: &x {m: 1}\n  b: *x\n", "v.a", "cannot be changed here"),
        ("v:\n  a: ${spec}\n", "v.a.m=2", "f:2: `v.a` is not written as a mapping"),
        ("v: {mem: 1}\n", "v.men", "did you mean `mem`?"),
        ("v: {a: 1, b: 2}\n", "v.a>b", "`b` is here already"),
    ] {
        let refusal = edited(text, order).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn formatting_evens_out_white_space_and_keeps_content() {
    for (before, after) in [
        ("\n\na :   { b:  ${x} ,c: [ 1,2 ] }   # c  \n\n\n\nd: 'a  b'", "a: {b: ${x}, c: [1, 2]}   # c\n\nd: 'a  b'\n"),
        ("a:\n-   b: 1\n    c:\n    - - 2\n      - 3\n", "a:\n  - b: 1\n    c:\n      - - 2\n        - 3\n"),
        (
            "a:\n    # b\n    b: |\n        x  \n\n\n          y\n# c\n",
            "a:\n  # b\n  b: |\n    x  \n\n\n      y\n# c\n",
        ),
        ("a:\n    b: |2\n        x\n", "a:\n  b: |2\n      x\n"),
        ("a:\n    # off: 1\nb: one\n       two\n", "a:\n  # off: 1\nb: one\n  two\n"),
        ("---\n{\"a\":[\n      1,\n # c\n ]}\n", "---\n{\"a\": [\n    1,\n    # c\n  ]}\n"),
        ("# only\n\n", "# only\n"),
        ("", ""),
    ] {
        assert_eq!((formatted(before).as_str(), formatted(after).as_str()), (after, after));
    }
}

/// A file of VMs in mixed styles, in which every `# keep` is a comment that no edit of a field may lose.
fn document() -> impl Strategy<Value = String> {
    let entry = prop::sample::select(vec![
        " {}",
        "",
        "  { m: ${m},p: {r: é} }  # keep",
        " {m: , p}",
        " {\n>>m: 1, # keep\n>>p: {r: 'a, b'},\n>}",
        " # keep\n>>m: 1 # keep\n\n\n>>p:\n>>>r: \"x\n>>>>y\"",
        "\n>>t:\n>>- a\n>>-  b: 1\n# keep\n>>m: |+\n>>>a: # b \n",
        "\n>>p: {}\n>>m: >-\n>>>one\n\n>>>two\n>># keep",
    ]);
    (prop::collection::vec(entry, 3), 1..5usize, prop::sample::select(vec!["", "n: 1", "...\n"])).prop_map(
        |(entries, step, end)| {
            let vms: String = entries.iter().enumerate().map(|(index, entry)| format!(">v{index}:{entry}\n")).collect();
            format!("# keep\nv:\n{vms}{end}")
                .replace(">-\n", "FOLD")
                .replace('>', &" ".repeat(step))
                .replace("FOLD", ">-\n")
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_field_can_be_set_and_removed(
        text in document(),
        path in "v\\.v[0-3]\\.(m|t|p\\.r|n\\.e\\.w)",
        value in prop::sample::select(vec!["1", "a, b", "[${x}, {k: v}]", "\"a\\nb\"", "{k: 'no'}", "x: y"]),
    ) {
        let set = edited(&text, &format!("{path}={value}")).unwrap();
        let document = tree(&set);
        prop_assert!(path.split('.').try_fold(&document, Node::get).unwrap().means(&tree(value)));
        prop_assert_eq!(set.matches("# keep").count(), text.matches("# keep").count());
        for gone in [&path, &path[..4]] {
            let document = tree(&edited(&set, gone).unwrap());
            prop_assert!(gone.split('.').try_fold(&document, Node::get).is_none());
        }
    }

    #[test]
    fn formatting_is_idempotent_and_keeps_comments(text in document()) {
        let once = formatted(&text);
        prop_assert_eq!(once.matches("# keep").count(), text.matches("# keep").count());
        prop_assert_eq!(formatted(&once), once);
    }

    #[test]
    fn no_text_makes_them_panic(text in "([av]: |[-:?] |\\$\\{é\\}|\n *|[\\[\\]{},#|>'\"a\t]|&a |\\*a ){0,14}") {
        if let Ok(once) = format(&Source::new("f", &text)) {
            prop_assert!(tree(&once).means(&tree(&text)));
            prop_assert_eq!(formatted(&once), once);
        }
        for order in ["v.a=1", "v.a", "v", "a>b"] {
            if let Ok(after) = edited(&text, order) {
                prop_assert!(tree(&after).entries().is_ok());
            }
        }
    }
}
