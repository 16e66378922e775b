fleetd:
  pve_exporter:
    token: {{ secret('pve-exporter-token') | json }}
