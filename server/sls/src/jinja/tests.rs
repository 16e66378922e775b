use fleetd_shared::tree::MemoryTree;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;
use crate::STACK_SIZE;

fn render_with(files: &[(&str, &str)]) -> Result<String, String> {
    let templates = Templates::new(Arc::new(MemoryTree::new(files)), "", Arc::default());
    let path = files[0].0.to_owned();
    let render = move || {
        let pillar = Data::from(&serde_json::json!({"app": {"port": 80, "users": ["ann"]}}));
        let renderer = Renderer::new(&templates, &crate::tests::subject(), &pillar, Powers::Host(Answers::default()));
        renderer.file(&path, &Data::empty_map()).map_err(|stop| format!("{stop:?}"))
    };
    std::thread::Builder::new().stack_size(STACK_SIZE).spawn(render).unwrap().join().unwrap()
}

fn render(text: &str) -> Result<String, String> {
    render_with(&[("t", text)])
}

/// `tests/salt` has the cases that Salt can vouch for.
#[test]
fn what_salt_gets_wrong_or_cannot_do_is_plain() {
    for (template, expected) in [
        ("{{ ifelse('db*', 1, 'T@web', 2, 3) }} {{ ifelse(false, 1, 3) }}", "2 3"),
        ("{{ pillar.app | string }} {{ pillar.app.keys() }}", "{'port': 80, 'users': ['ann']} ['port', 'users']"),
        ("{% set l = [1] | map('string') %}{{ l | join }}{{ l | join }} {{ \"'\" + ('<' | json) }}", "11 '\"<\""),
        ("{{ '2030-01-31 23:59' | strftime('%s') }}", "1896134340"),
        ("{{ salt['random.get_str']() == salt['random.get_str']() }}", "False"),
    ] {
        assert_eq!(render(template).as_deref(), Ok(expected), "{template}");
    }
}

#[test]
fn an_imported_file_has_its_own_directory_unless_it_takes_the_context() {
    let main = "{% from 'b/m' import d %}{{ d }} {% from 'b/m' import d with context %}{{ d }} \
                {% import_yaml '../b/y' as y %}{{ y }} {% include 'b/m' %}{{ d }} {{ tpldir }}";
    let files = [("a/t", main), ("b/m", "{% set d = tpldir %}"), ("b/y", "k: {{ tpldir }}")];
    assert_eq!(render_with(&files).as_deref(), Ok("b a {'k': 'b'} a a"));
}

#[test]
fn runaway_templates_hit_a_limit() {
    let many = "{% for a in range(9999) %}{% for b in range(9999) %}";
    for template in [
        format!("{many}{}{{% endfor %}}{{% endfor %}}", "x".repeat(10_000)),
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}".into(),
        "{% include 't' %}".into(),
        "{{ salt['slsutil.renderer']('salt://t') }}".into(),
        "{{ range(99) | permutations | list }}".into(),
        "{{ '::/0' | network_hosts }}".into(),
        "{{ '%999999999999s' % 'a' }}".into(),
        "{{ '{:999999999999}'.format('a') }}".into(),
        "{{ [1] | batch(999999999999, 0) | list }}".into(),
        "{{ [1] | slice(999999999999) | list }}".into(),
        "{{ ('a' * 80) | regex_search('(a*)*\\\\1b') }}".into(),
        "{% set n = namespace(t='a') %}{% for i in range(99) %}{% set n.t = n.t ~ n.t %}{% endfor %}".into(),
        "{% set l = [1] %}{% for i in range(99) %}{% do l.extend(l) %}{% endfor %}".into(),
        "{{ 'x' * 10 ** 12 }}".into(),
        "{% set l = [] %}{% do l.append([l]) %}".into(),
        "{% set n = namespace(l=[]) %}{% for i in range(9999) %}{% set n.l = [n.l] %}{% endfor %}".into(),
        "{% set n = namespace(l=[]) %}{% for i in range(9999) %}{% do n.l.append([]) %}{% set n.l = n.l[0] %}{% endfor %}".into(),
        format!("{{{{ 1{} }}}}", " + 1".repeat(100_000)),
    ] {
        let error = render(&template).unwrap_err();
        assert!(["limit", "itself", "too l"].iter().any(|word| error.contains(word)), "{template:.80}: {error}");
    }
}

const PIECES: &[&str] = &[
    "{%",
    "%}",
    "{%-",
    "-%}",
    "{{",
    "}}",
    "{#",
    "#}",
    " ",
    " ",
    "\n",
    "do",
    "import_yaml",
    "load_json",
    "endload",
    "as",
    "with context",
    "profile",
    "for",
    "in",
    "endfor",
    "if",
    "endif",
    "macro",
    "endmacro",
    "raw",
    "endraw",
    "self",
    "true",
    "=",
    ",",
    ":",
    "(",
    ")",
    "[",
    "]",
    "|",
    "'t'",
    r"'\/'",
    "'",
    "é",
    "x",
    "1",
    "varargs",
    "#jinja2: {}\n",
];
const VALUES: &[&str] = &[
    "''",
    "'é a'",
    "'%é{'",
    "'::1/0'",
    "0",
    "-1",
    "9223372036854775807",
    "1e300",
    "none",
    "[]",
    "[1, 'a', [2]]",
    "{}",
    "{'a': {1: none} }",
    "(1,)",
    "salt",
    "absent",
];

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_prepass_moves_no_line_and_nothing_after_it_panics(pieces in prop::collection::vec(select(PIECES), 0..14)) {
        let text = pieces.concat();
        for text in [format!("{{% {text} %}}"), format!("{{{{ {text} }}}}"), text] {
            let translated = prepass::translate(&text, Dialect::default().syntax()).unwrap();
            prop_assert_eq!(translated.matches('\n').count(), text.matches('\n').count());
            let _ = templates::prepare(&Source::new("t", text), "t", &Dialect::default());
        }
    }

    #[test]
    fn raw_text_comes_through_unchanged(text in r#"[{}%#\\"'é\n a-]{0,20}"#) {
        prop_assert_eq!(render(&format!("{{% raw %}}{text}{{% endraw %}}")), Ok(text));
    }

    #[test]
    fn no_filter_or_function_panics_on_any_arguments(
        filter in select(vocabulary().filters),
        function in select(vocabulary().functions),
        values in prop::collection::vec(select(VALUES), 1..4),
    ) {
        let _ = render(&format!("{{{{ {} | {filter}({}) }}}}", values[0], values[1..].join(", ")));
        let _ = render(&format!("{{{{ salt['{function}']({}) }}}}", values.join(", ")));
    }
}

#[test]
fn a_semicolon_in_the_users_text_does_not_end_the_cause() {
    for (template, cause, hint) in [
        ("{{ raise('no port; no host') }}", "no port; no host", "check the values that this line uses"),
        ("{{ 'x' | regex_search('(a; b') }}", "`(a; b` is not a regular expression", "check its brackets"),
        (
            "{{ salt['file.file_exists']('x', **{'a; b': 1}) }}",
            "file.file_exists has no argument `a; b`",
            "the choices are",
        ),
    ] {
        let error = render(template).unwrap_err();
        assert!(error.contains(&format!("message: \"{cause}\"")), "{error}");
        assert!(error.contains(&format!("hint: Some(\"{hint}")), "{error}");
    }
}
