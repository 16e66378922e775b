base:
  '*':
    - fleetd.node_exporter
