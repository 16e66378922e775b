# These agents serve a few host metrics themselves. A real machine would install node_exporter.
node:
  catalog.registered:
    - port: {{ grains.get('metrics_port', 9100) }}
    - interval: 5s
