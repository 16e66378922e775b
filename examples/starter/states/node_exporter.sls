# On RHEL and its rebuilds, the package comes from EPEL.
{% set package = salt['grains.filter_by']({'Debian': 'prometheus-node-exporter', 'RedHat': 'node-exporter'}) %}

node_exporter:
  pkg.installed:
    - name: {{ package }}
    - install_recommends: False
  service.running:
    - name: prometheus-node-exporter
    - enable: True
    - watch:
      - pkg: node_exporter
      - file: /etc/default/prometheus-node-exporter
  catalog.registered:
    - name: node
    - port: {{ pillar.node_exporter.port }}
    - require:
      - service: node_exporter

/etc/default/prometheus-node-exporter:
  file.managed:
    - contents: ARGS="--web.listen-address=:{{ pillar.node_exporter.port }}"
    - mode: '0644'
    - require:
      - pkg: node_exporter
