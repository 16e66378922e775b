use fleetd_shared::diagnostic::Problem;
use fleetd_shared::state::{RequisiteKind, Supply};
use fleetd_shared::tree::MemoryTree;
use serde_json::json;

use super::*;

struct OneSecret;

impl Secrets for OneSecret {
    fn all(&self) -> Vec<&Secret> {
        static DB: std::sync::LazyLock<Secret> = std::sync::LazyLock::new(|| Secret::new("hunter2"));
        vec![&DB]
    }

    fn reveal(&self, name: &str) -> Result<Secret, Problem> {
        if name == "db" {
            Ok(Secret::new("hunter2"))
        } else {
            Err(Problem::new(format!("there is no secret `{name}`")).next("set it"))
        }
    }
}

pub(crate) fn subject() -> Subject {
    let grains = json!({"id": "vm-01", "os_family": "Debian", "role": "db", "tricky": "{{ 7 * 7 }}", "fleetd": {"tags": ["web"]}});
    Subject {
        id: "vm-01".parse().unwrap(),
        grains: grains.as_object().unwrap().clone(),
        trusted_grains: ["id".into(), "fleetd".into()].into(),
        states: Vec::new(),
        pillar: Vec::new(),
        occasion: Occasion::now(),
    }
}

pub(crate) fn compiler(files: &[(&str, &str)]) -> Compiler {
    Compiler::new(Arc::new(MemoryTree::new(files)), Arc::new(OneSecret), Options::default())
}

fn compile_with(files: &[(&str, &str)], answers: &Answers) -> Result<Compiled, Stop> {
    compiler(files).compile(&subject(), &Selection::Named(vec!["a".into()]), answers)
}

fn compile(files: &[(&str, &str)]) -> Compiled {
    compile_with(files, &Answers::default()).unwrap_or_else(|stop| panic!("{stop:?}"))
}

fn ids(compiled: &Compiled) -> String {
    compiled.states.iter().map(|state| state.name.as_str()).collect::<Vec<_>>().join(" ")
}

/// The first error or warning, whether it stops the compile or only one state.
fn mistake(files: &[(&str, &str)]) -> Diagnostic {
    match compile_with(files, &Answers::default()) {
        Ok(compiled) => compiled.findings.first().expect("a finding").clone(),
        Err(Stop::Failed(mistakes)) => mistakes[0].clone(),
        Err(other) => panic!("{other:?}"),
    }
}

fn rendered(compiled: &Compiled, content: fleetd_shared::digest::Content) -> String {
    let Some(Body::Rendered(bytes)) = compiled.body(content.digest) else { panic!("no rendered body") };
    String::from_utf8(bytes.to_vec()).unwrap()
}

#[test]
fn the_top_file_picks_by_glob_list_grain_and_tag() {
    let top =
        "base:\n  'vm-*': [a]\n  'db-*': [no]\n  'os_family:deb*': [{match: grain}, b]\n  T@web: [c]\n  L@x,vm-01: [d]";
    let files = [
        ("states/top.sls", top),
        ("states/a.sls", "a: cmd.run"),
        ("states/b/init.sls", "b: cmd.run"),
        ("states/c.sls", "c: cmd.run"),
        ("states/d.sls", "d: cmd.run"),
    ];
    let compiled = compiler(&files).compile(&subject(), &Selection::Highstate, &Answers::default()).unwrap();
    assert_eq!(compiled.sls_names(), ["a", "b", "c", "d"]);
}

#[test]
fn includes_come_first_and_requisites_are_pulled_forward() {
    let a = "one:\n  cmd.run:\n    - require: [{cmd: three}]\ntwo: cmd.run\nthree: cmd.run\n\
             four:\n  cmd:\n    - run\n    - onchanges_in: [two]\nlast:\n  cmd.run: [order: last]\n\
             many:\n  cmd.run:\n    - names: [x, y]\nfirst:\n  cmd.run: [order: 1]\ninclude: [.b]";
    let compiled = compile(&[("states/a/init.sls", a), ("states/a/b.sls", "included: cmd.run\ninclude: [a]")]);
    assert_eq!(ids(&compiled), "first included three one four two x y last");
    let requisite = compiled.states[5].requisites[0];
    assert_eq!((requisite.kind, requisite.state), (RequisiteKind::Onchanges, 4));
}

#[test]
fn mistakes_have_a_file_a_line_and_a_hint() {
    for (text, line, message, hint) in [
        ("a:\n  file.manged: []", 2, "no state function", "`file.managed`"),
        ("/a:\n  file.managed:\n    - mdoe: 600", 3, "no argument `mdoe`", "`mode`"),
        ("/a:\n  file.managed:\n    - contents: a\n    - contents: b", 4, "given twice", "a.sls:3"),
        ("a:\n  cmd.run:\n    - names:\n      - b:\n        - cwd: /a\n        - cwd: /b", 6, "given twice", "a.sls:5"),
        ("extend:\n  a:\n    cmd:\n      - require: [b]\n      - require: [c]", 5, "given twice", "a.sls:4"),
        ("#!json\n{\"a\": \"cmd.run\",\n\"a\": \"test.nop\"}", 3, "appears twice", "keep one"),
        ("a:\n  cmd.run:\n    - name: “ls {{ 1 }}”", 3, "curly quotes", "straight"),
        ("<<<<<<< HEAD\n{% if a %}\n=======\n{% if b %}\n>>>>>>> b\n{% endif %}", 1, "merge conflict", "delete"),
        ("/a:\n  file.managed:\n    - mode: 888", 3, "`mode`", "octal"),
        ("/a:\n  file.managed:\n    - source: salt://b.con", 3, "does not exist", "salt://b.conf"),
        ("/a:\n  file.managed:\n    - selinux: {}", 3, "does not support", "remove"),
        ("/a:\n  file.managed:\n    - context:\n      a: 1", 4, "no argument `a`", "remove"),
        ("a:\n  cmd.run:\n    - require: [pkg: b]\nb: cmd.run", 3, "no state matches", "`cmd: b`"),
        ("a:\n  cmd.run: [require: [b]]\nb:\n  cmd.run: [require: [a]]", 4, "a → b → a", "remove"),
        ("a:\n  cmd.run: [watch: [b]]\nb: cmd.run", 2, "runs every time", "onchanges"),
        ("a:\n  pkg.installed\n    - name: b", 3, "invalid YAML", "colon"),
        ("\n{{ pillar.get(“a”) }}", 2, "curly quotes", "straight"),
        ("\n{% if\u{a0}true %}{% endif %}", 2, "U+00A0", "plain spaces"),
        ("{% load_yaml as d %}\na:\n\u{a0} b: 1\n{% endload %}", 3, "U+00A0", "plain spaces"),
        ("inlcude:\n  - b", 1, "no state function", "`include`"),
        ("include:\n  - aa", 2, "no SLS `aa`", "`a`"),
        ("\n{{ grains.os_famly }}: cmd.run", 2, "undefined", "`os_family`"),
        ("\n{{ pilar.a }}: cmd.run", 2, "undefined", "`pillar`"),
        ("\n\n{{ 1 | defualt }}", 3, "no filter", "`default`"),
        ("{% if true %}\na: cmd.run\n", 1, "invalid Jinja", "closed"),
        ("{{ salt['pilar.get']('a') }}", 1, "no function", "`pillar.get`"),
        ("{% from 'b.cnf' import x %}", 1, "b.cnf", "`b.conf`"),
        ("{{ secret('db') }}", 1, "pillar only", "pillar file"),
        ("{% for i in [1, 2] %}\n\n\na{{ i }}: cmd.run\n{% endfor %}\nb:\n\tcmd.run: []", 7, "invalid YAML", "tabs"),
        ("{#\n#}{%- for i in [1, 2] %}\na: cmd.run\n{%- endfor %}", 3, "appears twice", "a.sls:3"),
        ("s:\n  catalog.registered:\n    - port: 1\n    - labels: {a-b: c}", 4, "`a-b`", "letters"),
    ] {
        let found = mistake(&[("states/a.sls", text), ("states/b.conf", "")]);
        let place = found.place.as_ref().unwrap_or_else(|| panic!("{found}"));
        assert!(
            found.message.contains(message) && found.hint.as_ref().is_some_and(|text| text.contains(hint)),
            "{found}"
        );
        assert_eq!((place.file.as_str(), place.line), ("states/a.sls", line), "{found}");
        assert_eq!(place.excerpt, text.lines().nth(line - 1).unwrap());
    }
}

#[test]
fn a_slip_for_an_argument_stops_every_state() {
    for (state, meant) in [
        ("cmd.run: [unles: x]", "unless"),
        ("cmd.run: [requier: [b]]", "require"),
        ("module.run: [test.ping: [], onchnages: [b]]", "onchanges"),
        ("cmd.run: [retry: {atempts: 3}]", "attempts"),
        ("test.nop: [watch-in: [b]]", "watch_in"),
        ("file.managed: [Mode: 600]", "mode"),
        ("file.managed: [owner: ann]", "user"),
        ("file.managed: [file_mode: 600]", "mode"),
        ("file.managed: [source: salt://t/words, template: jinja, mod: 600]", "mode"),
        ("file.managed: [source: salt://t/own, users: [ann]]", "user"),
    ] {
        let text = format!("b: cmd.run\n/a: {{{state}}}");
        let files =
            [("states/a.sls", &*text), ("states/t/words", "mod {{ grains.mod }}"), ("states/t/own", "{{ users }}")];
        let Err(Stop::Failed(mistakes)) = compile_with(&files, &Answers::default()) else { panic!("{state} runs") };
        assert_eq!(mistakes[0].hint, Some(format!("did you mean `{meant}`?")), "{state}");
    }
}

#[test]
fn a_key_that_a_template_reads_is_no_slip() {
    for state in [
        "file.managed: [source: salt://t/own, template: jinja, users: [ann]]",
        "file.managed: [source: salt://outer, template: jinja, users: [ann]]",
        "file.recurse: [source: salt://t, template: jinja, users: [ann]]",
        "test.nop: [colour: red, unless: 'true']",
        "cmd.run: [cwd: /a, cwd: /a]",
    ] {
        let text = format!("/a: {{{state}}}");
        let outer = ("states/outer", "{% include 't' ~ '/own' %}");
        let compiled = compile(&[("states/a.sls", &text), outer, ("states/t/own", "{{ users[0] }}")]);
        assert_eq!(compiled.findings, [], "{state}");
    }
    assert!(!mistake(&[("states/a.sls", "a: {cmd.run: [colour: red]}")]).is_error());
}

#[test]
fn a_pillar_value_that_another_tool_encrypted_is_refused() {
    let message = "password: |\n  -----BEGIN PGP MESSAGE-----\n\n  hQEMA\n  -----END PGP MESSAGE-----\n";
    let pillar = |file: &str, subject: &Subject| {
        let files = [("pillar/top.sls", "base: {'*': [p]}"), ("pillar/p.sls", file), ("pillar/data.yaml", message)];
        compiler(&files).pillar(subject).map_err(|errors| errors[0].one_line())
    };
    let declared = fleetd_shared::yaml::parse(&Source::new("fleet.yaml", message)).unwrap();
    for (file, subject, expected) in [
        (message, subject(), "pillar/p.sls:2: this value is encrypted with gpg"),
        (
            "{% import_yaml 'data.yaml' as d %}a: {{ d | json }}",
            subject(),
            "pillar/data.yaml:2: this value is encrypted",
        ),
        ("a: ENC[AES256_GCM,data:x]", subject(), "pillar/p.sls:1: this value is encrypted with sops"),
        ("", Subject { pillar: vec![declared], ..subject() }, "this value is encrypted with gpg"),
    ] {
        let error = pillar(file, &subject).unwrap_err();
        assert!(error.contains(expected) && error.contains("fleetd secret set NAME"), "{error}");
    }
    assert!(pillar("# -----BEGIN PGP MESSAGE-----\nkey: -----BEGIN PGP PUBLIC KEY BLOCK-----", &subject()).is_ok());
}

#[test]
fn a_mistake_in_an_import_names_the_chain() {
    let found =
        mistake(&[("states/a.sls", "\n{% from 'm.jinja' import x %}"), ("states/m.jinja", "\n\n{% set x = nope.a %}")]);
    assert_eq!(found.place.as_ref().map(|place| (place.file.as_str(), place.line)), Some(("states/m.jinja", 3)));
    assert_eq!(found.notes, ["imported at states/a.sls:2"]);
}

#[test]
fn a_templates_error_fails_only_its_state() {
    let a = "/a:\n  file.managed: [source: salt://t, template: jinja]\nb: cmd.run";
    let compiled = compile(&[("states/a.sls", a), ("states/t", "x\n{{ nope }}")]);
    assert!(compiled.states[0].fault.as_ref().unwrap().starts_with("states/t:2: "));
    assert_eq!(compiled.states[1].fault, None);
}

#[test]
fn templates_see_context_and_pillar_and_grains_stay_text() {
    let a = "/a:\n  file.managed:\n    - source: [salt://none, salt://t]\n    - template: jinja\n    - defaults: {a: 1, b: 1}\n    - context: {b: 2}";
    let compiled = compile(&[
        ("states/a.sls", a),
        ("states/t", "{{ a }} {{ b }} {{ pillar.p.x }} {{ pillar.p.y }} {{ grains.tricky }} {{ source }}\r\n"),
        ("pillar/top.sls", "base: {'*': [one, two]}"),
        ("pillar/one.sls", "p: {x: 1, y: 1}"),
        ("pillar/two.sls", "p: {y: {{ secret('db') }} }"),
    ]);
    let Some(Supply::Ready(content)) = compiled.states[0].source else { panic!("{:?}", compiled.states) };
    assert_eq!(rendered(&compiled, content), "1 2 1 hunter2 {{ 7 * 7 }} salt://t\n");
}

#[test]
fn only_the_files_that_states_name_can_be_had() {
    let compiled = compile(&[
        ("states/a.sls", "/a:\n  file.managed: [source: salt://f]"),
        ("states/f", "mine"),
        ("pillar/p.sls", "other"),
    ]);
    assert!(compiled.body(fleetd_shared::digest::Digest::of("mine")).is_some());
    assert!(compiled.body(fleetd_shared::digest::Digest::of("other")).is_none());
    for escape in ["/a:\n  file.managed: [source: salt://../pillar/p.sls]", "{% include '../pillar/p.sls' %}"] {
        assert!(mistake(&[("states/a.sls", escape), ("pillar/p.sls", "other")]).is_error());
    }
}

#[test]
fn a_question_for_the_host_stops_the_compile_or_defers_the_template() {
    let a = "{{ salt['cmd.run']('one') }}: cmd.run\n/a:\n  file.managed: [source: salt://t, template: jinja]";
    let files = [("states/a.sls", a), ("states/t", "{{ salt.cmd.run('one') }}")];
    let answered = |stop, value: &str| {
        let Stop::Ask(call, _) = stop else { panic!("{stop:?}") };
        assert_eq!((call.function.as_str(), &call.args[..]), ("cmd.run", &[json!("one")][..]));
        let mut answers = Answers::default();
        answers.add(*call, Returned::Value(value.into()));
        answers
    };
    let answers = answered(compile_with(&files, &Answers::default()).err().unwrap(), "early");
    let mut compiled = compile_with(&files, &answers).unwrap();
    assert_eq!((ids(&compiled).as_str(), compiled.states[1].source), ("early /a", Some(Supply::Deferred(0))));
    let answers = answered(compiled.render_deferred(0, &Answers::default()).unwrap_err(), "late");
    let content = compiled.render_deferred(0, &answers).unwrap();
    assert_eq!(rendered(&compiled, content), "late");
}

#[test]
fn no_claimed_grain_leads_to_a_secret() {
    let pillar = |top: &str, file: &str| {
        let files = [("pillar/top.sls", top), ("pillar/p.sls", file), ("pillar/s.sls", "s: {{ secret('db') }}")];
        compiler(&files).pillar(&subject()).map(|pillar| pillar.to_json()).map_err(|errors| errors[0].message.clone())
    };
    for (top, file) in [
        ("base: {'G@role:db': [s]}", ""),
        ("base: {'G@role:db': [p]}", "include: [s]"),
        ("base: {'*': [{{ 's' if grains.role == 'db' }}]}", ""),
        ("base: {'*': [p]}", "{% if grains.role == 'db' %}include: [s]{% endif %}"),
        ("base: {'*': [p]}", "{% set s = secret('db') %}{% if salt['grains.get']('role') %}s: {{ s }}{% endif %}"),
        ("base: {'*': [p]}", "{% if 'role' in grains %}s: {{ secret('db') }}{% endif %}"),
        ("base: {'*': [p]}", "{% if 'db' in grains | string %}s: {{ secret('db') }}{% endif %}"),
    ] {
        assert!(pillar(top, file).unwrap_err().contains("claims for itself"), "{top} {file}");
    }
    for (top, file) in [
        ("base: {'T@web': [s]}", ""),
        ("base: {'*': [p, s]}", "{% if grains.role %}{% endif %}"),
        ("base: {'*': [p]}", "{% if grains.id == 'vm-01' %}include: [s]{% endif %}"),
    ] {
        assert_eq!(pillar(top, file), Ok(json!({"s": "hunter2"})), "{top} {file}");
    }
    assert!(pillar("base: {'*': [p]}", "a: {{ salt['cmd.run']('id') }}").unwrap_err().contains("runs nothing"));
}
