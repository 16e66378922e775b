use crate::tests::{compiler, subject};
use crate::{Answers, STACK_SIZE, Selection, Stop};

const STATES: [&str; 3] = [
    "include: [.b]\nweb:\n  pkg.installed:\n    - pkgs: [nginx, {curl: '8.*'}]\n  service.running:\n    - watch: [{file: /a}]\n\
     /a:\n  file.managed: [source: 'salt://t', template: jinja, mode: 644, require_in: [{cmd: b}]]\n\
     extend: {b: {cmd.run: [order: last]}}\n",
    "{%- set m = salt['grains.filter_by']({'Debian': {'p': 'a'}}, merge=pillar.get('x', {})) %}\n\
     {% for k, v in m | dictsort if v is string %}{{ k ~ loop.index }}: {cmd.run: [name: {{ ('%s-%03d' % (v[:1], 2)) | json }}]}\n{% endfor %}",
    "#!jinja|yaml\n{% load_yaml as d %}a: [1]{% endload %}{% do d.a.append(2) %}{% macro m(x=1) %}{{ '{:>4}'.format(x) }}{% endmacro %}\n\
     a: {test.nop: [name: \"{{ m() | trim }} {{ '192.0.2.0/24' | ipv4 }} {{ 'a.b'.split('.') | join('') }} {% raw %}{{{% endraw %}\"]}",
];

fn on_a_compilers_stack(fuzz: fn()) {
    std::thread::Builder::new().stack_size(STACK_SIZE).spawn(fuzz).unwrap().join().unwrap();
}

fn compiles(files: &[(&str, &str)], selection: &Selection) -> bool {
    let others = [("states/b.sls", "b: cmd.run"), ("states/t", "{{ grains.id }}"), ("pillar/p.sls", "x: {y: 1}")];
    match compiler(&[files, &others].concat()).compile(&subject(), selection, &Answers::default()) {
        Err(Stop::Failed(mistakes)) => mistakes.iter().all(|mistake| mistake.to_string().is_empty()),
        outcome => outcome.is_ok(),
    }
}

#[test]
fn states_and_their_templates_are_compiled() {
    on_a_compilers_stack(|| {
        fleetd_fuzz::texts(&STATES, |text| compiles(&[("states/a.sls", text)], &Selection::Named(vec!["a".into()])));
    });
}

#[test]
fn top_files_are_read() {
    on_a_compilers_stack(|| {
        let samples = ["base:\n  'G@os_family:Deb* and not S@192.0.2.0/24': [b]\n  'vm-\\d+': [{match: pcre}, b]\n"];
        fleetd_fuzz::texts(&samples, |text| {
            let pillar_top = text.replace("b]", "p]");
            compiles(&[("states/top.sls", text), ("pillar/top.sls", &pillar_top)], &Selection::Highstate)
        });
    });
}
