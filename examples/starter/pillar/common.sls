fleetd:
  node_exporter:
    port: 9100
