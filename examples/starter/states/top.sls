base:
  '*':
    - node_exporter
