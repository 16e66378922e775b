//! The work that every tool is given. Each ten states are a directory, eight templated files and a guarded command.

use std::path::Path;

use crate::harness::write;

const STATES: &str = "
{% for d in range(pillar.directories) %}
{% set folder = pillar.root ~ '/d' ~ d %}
{{ folder }}:
  file.directory: [mode: '0755', makedirs: True]
{% for f in range(8) %}
{{ folder }}/f{{ f }}.conf:
  file.managed:
    - source: salt://app.conf.jinja
    - template: jinja
    - mode: '0644'
    - context: {number: '{{ d }}-{{ f }}'}
{% endfor %}
mark-{{ d }}:
  cmd.run:
    - name: touch {{ folder }}/done
    - unless: test -e {{ folder }}/done
{% endfor %}
";

const TEMPLATE: &str = "\
name = {{ number }}
host = {{ grains['id'] }}
listen = {{ pillar['port'] }}
{% for peer in pillar['peers'] %}peer = {{ peer }}
{% endfor %}";

pub const PEERS: [&str; 3] = ["alpha", "beta", "gamma"];

/// `machines` get the states, under `root`. Every machine gets one file, which shows that it has applied something.
pub fn write_tree(tree: &Path, root: &Path, machines: &str, states: usize) {
    let (root, directories) = (root.display(), states / 10);
    let pillar = format!(
        "root: {root}/{{{{ grains['id'] }}}}\ndirectories: {directories}\nport: 80{{{{ grains['id'] | length }}}}\npeers: {PEERS:?}"
    );
    for (path, text) in [
        ("states/top.sls", format!("base: {{'{machines}': [work], '* and not {machines}': [match: compound, first]}}")),
        ("states/first.sls", "{{ pillar.root }}.applied: {file.managed: [contents: applied, makedirs: True]}".into()),
        ("states/work.sls", STATES.into()),
        ("states/app.conf.jinja", TEMPLATE.into()),
        ("pillar/top.sls", "base: {'*': [own]}".into()),
        ("pillar/own.sls", pillar),
    ] {
        write(&tree.join(path), text);
    }
}
