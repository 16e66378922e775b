use fleetd_shared::tree::MemoryTree;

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

#[test]
fn templates_behave_as_in_python() {
    for (template, expected) in [
        ("{% set l = [] %}{% for i in range(3) %}{% do l.append(i) %}{% endfor %}{{ l }}", "[0, 1, 2]"),
        (
            "{% set d = {'a': {'b': 1}} %}{% set _ = d.a.update({'c': none}, e=true) %}{{ d }}",
            "{'a': {'b': 1, 'c': None, 'e': True}}",
        ),
        ("{% set l = [1] + [2] %}{% do l.extend(l[:1]) if true %}{{ l }} {{ l.pop(0) }} {{ l[-1] }}", "[1, 2, 1] 1 1"),
        ("{% do salt['pillar.get']('app:users').append('bob') %}{{ pillar.app.users }}", "['ann', 'bob']"),
        ("{{ '%s:%03d' % ('a', 7) }} {{ '%s' % [1] }} {{ -7 % 3 }} {{ '{}-{x}'.format(1, x=2) }}", "a:007 [1] 2 1-2"),
        (
            "{{ ' a b  c '.split(None, 1) }} {{ 'a.b.c'.rsplit('.', 1) }} {{ 'a=b'.partition('=') }}",
            "['a', 'b  c '] ['a.b', 'c'] ('a', '=', 'b')",
        ),
        ("{% for k, v in {'b': 1, 'a': 2}.items() %}{{ k }}{{ v }}{% else %}no{% endfor %}", "b1a2"),
        (
            "{{ {'b': 1, 'a': 'é'} | json }} {{ {'b': [], 'a': 'no'} | yaml }}",
            r#"{"a": "\u00e9", "b": 1} {a: 'no', b: []}"#,
        ),
        (
            "{{ nope | default(1) }}{{ '' | default(2, boolean=true) }}{{ 'x' if false }}{{ pillar.get('no') }}",
            "12None",
        ),
        (
            "{{ salt['grains.filter_by']({'Deb*': {'a': 1}, 'z': {'b': 2}}, merge={'c': 3}, base='z') }}",
            "{'b': 2, 'a': 1, 'c': 3}",
        ),
        ("{{ 'pillar.get' in salt }} {{ 'no.such' in salt }} {{ 'no.such' not in salt }}", "True False True"),
        ("{% load_yaml as x %}a: [1]{% endload %}{% do x.a.append(2) %}{{ x }}", "{'a': [1, 2]}"),
        ("{% raw %}{{ a }}{% endraw %} { {{- 1 }} {%- if 0 %}a{% elif 1 -%} b{% else %}c{% endif %}", "{{ a }} {1b"),
        ("{% macro m(a, b=[]) %}{{ a }}{{ b }}{{ caller() }}{% endmacro %}{% call m(1) %}c{% endcall %}", "1[]c"),
        ("{% set n = namespace(a=0) %}{% for i in [1, 2] %}{% set n.a = n.a + i %}{% endfor %}{{ n.a }}", "3"),
        ("{% filter upper | indent(2, true) %}a\nb\n{% endfilter %}{% set a, b = 1, 2.0 %}{{ b }}", "  A\n  B\n2.0"),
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
        "{{ 'x' * 10 ** 12 }}".into(),
        "{% set l = [] %}{% do l.append([l]) %}".into(),
        "{% set n = namespace(l=[]) %}{% for i in range(9999) %}{% set n.l = [n.l] %}{% endfor %}".into(),
        "{% set n = namespace(l=[]) %}{% for i in range(9999) %}{% do n.l.append([]) %}{% set n.l = n.l[0] %}{% endfor %}".into(),
        format!("{{{{ 1{} }}}}", " + 1".repeat(100_000)),
    ] {
        let error = render(&template).unwrap_err();
        assert!(["limit", "itself", "too l"].iter().any(|word| error.contains(word)), "{error}");
    }
}
