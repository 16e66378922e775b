{%- from 'fleetd/settings.jinja' import configure %}
{%- set is_debian = grains.os_family == 'Debian' %}
{#- RHEL and its rebuilds have the package only in EPEL. #}
{%- set exporter = {
      'install': 'package' if is_debian or grains.os == 'Fedora' else 'archive',
      'package': 'prometheus-node-exporter' if is_debian else 'node-exporter',
      'version': '1.9.1',
      'url': none,
      'sha256': none,
      'port': 9100,
      'textfile_dir': '/var/lib/prometheus/node-exporter',
      'args': [],
    } %}
{%- do configure('node_exporter', exporter) %}
{%- set args = ['--web.listen-address=:' ~ exporter.port, '--collector.textfile.directory=' ~ exporter.textfile_dir] + exporter.args %}

{% if exporter.install == 'package' %}
fleetd-node-exporter-program:
  pkg.installed:
    - name: {{ exporter.package | json }}
    - install_recommends: False

fleetd-node-exporter-settings:
  file.managed:
    - name: /etc/default/prometheus-node-exporter
    - contents: {{ ('ARGS=' ~ args | join(' ') | json) | json }}
    - mode: '0644'
    - require:
      - fleetd-node-exporter-program

{% elif exporter.install == 'archive' %}
{%-   set arch = {'x86_64': 'amd64', 'aarch64': 'arm64', 'armv7l': 'armv7', 'i686': '386'}.get(grains.cpuarch, grains.cpuarch) %}
{%-   set release = 'https://github.com/prometheus/node_exporter/releases/download/v' ~ exporter.version %}
{%-   set name = 'node_exporter-' ~ exporter.version ~ '.linux-' ~ arch %}
{%-   set url = exporter.url or release ~ '/' ~ name ~ '.tar.gz' %}
{%-   set program = '/opt/node_exporter/' ~ name ~ '/node_exporter' %}
fleetd-node-exporter-user:
  user.present:
    - name: node_exporter
    - system: True
    - home: /
    - createhome: False
    - shell: /usr/sbin/nologin

fleetd-node-exporter-program:
  archive.extracted:
    - name: /opt/node_exporter
    - source: {{ url | json }}
    - source_hash: {{ (exporter.sha256 or url.rsplit('/', 1)[0] ~ '/sha256sums.txt') | json }}
    - user: root
    - group: root
    - if_missing: {{ program | json }}
    - retry: {attempts: 3, interval: 10}

{%   if grains.get('virtual') not in ['container', 'systemd-nspawn'] and salt['file.file_exists']('/sys/fs/selinux/enforce') %}
# systemd starts a program outside the usual folders only if it is labelled as one.
fleetd-node-exporter-selinux:
  pkg.installed:
    - name: policycoreutils-python-utils
  selinux.fcontext_policy_present:
    - name: '/opt/node_exporter/[^/]+/node_exporter'
    - sel_type: bin_t
    - require:
      - pkg: fleetd-node-exporter-selinux

fleetd-node-exporter-label:
  selinux.fcontext_policy_applied:
    - name: {{ program | json }}
    - require:
      - fleetd-node-exporter-program
      - selinux: fleetd-node-exporter-selinux
    - require_in:
      - service: fleetd-node-exporter
{%   endif %}

fleetd-node-exporter-settings:
  file.managed:
    - name: /etc/systemd/system/prometheus-node-exporter.service
    - source: salt://fleetd/files/exporter.service.jinja
    - template: jinja
    - context: {{ {'description': 'Prometheus node exporter', 'account': 'node_exporter', 'command': [program] + args} | json }}
    - mode: '0644'
    - require:
      - fleetd-node-exporter-user

{% else %}
{{    raise('the pillar fleetd:node_exporter:install is `' ~ exporter.install ~ '`; use package or archive') }}
{% endif %}

fleetd-node-exporter-textfiles:
  file.directory:
    - name: {{ exporter.textfile_dir | json }}
    - makedirs: True
    - require:
      - fleetd-node-exporter-program

fleetd-node-exporter:
  service.running:
    - name: prometheus-node-exporter
    - enable: True
    - watch:
      - fleetd-node-exporter-program
      - fleetd-node-exporter-settings
  catalog.registered:
    - name: node
    - port: {{ exporter.port | json }}
    - tags: [prometheus]
    - check: {tcp: {{ ('localhost:' ~ exporter.port) | json }}, interval: 30s}
    - require:
      - service: fleetd-node-exporter
