# A Debian VM, a Fedora VM, a container, the hypervisor with both exporters, and Prometheus with Grafana.
#
#   1. Put your own values under `vars`, and your own addresses below.
#   2. fleetd secret set pve-token
#   3. fleetd doctor, which shows how to make both tokens, and fleetd secret set pve-exporter-token
#   4. fleetd secret set grafana-password, with which you sign in to Grafana as admin
#   5. fleetd apply, then fleetd join pve-01 --ssh root@pve-01

vars:
  server: 192.0.2.5
  url: https://pve-01.lab.example:8006
  fingerprint: "0000000000000000000000000000000000000000000000000000000000000000"
  bridge: vmbr0
  # Existing templates. `fleetd init` offers to build them from the current cloud images.
  debian: debian-13
  fedora: fedora-43
  ssh_key: ssh-ed25519 AAAA-put-your-own-key-here

fleet: {name: homelab, domain: lab.example, server: "${server}"}

sites:
  pve:
    proxmox:
      url: ${url}
      token: !secret pve-token
      fingerprint: ${fingerprint}
      storage: local-lvm

networks:
  lan:
    bridge: ${bridge}
    cidr: 192.0.2.0/24
    gateway: 192.0.2.1
    dns: [192.0.2.1]
    pool: 192.0.2.100-192.0.2.199

# These read the list of targets with no token, and may scrape the hypervisor's exporter.
discovery:
  allow: [127.0.0.1, 192.0.2.20]

profiles:
  base:
    network: lan
    cores: 1
    memory: 1GiB
    disk: 10GiB
    accept: auto
    users: [{name: ops, sudo: true, ssh_keys: ["${ssh_key}"]}]
    states: [fleetd.node_exporter]

vms:
  debian-01: {profile: base, template: "${debian}"}
  fedora-01: {profile: base, template: "${fedora}", family: redhat}
  monitor:
    profile: base
    template: ${debian}
    ip: 192.0.2.20
    memory: 2GiB
    states: [fleetd.prometheus, fleetd.grafana]
    pillar: {fleetd: {grafana: {admin_password: !secret grafana-password}}}

containers:
  files:
    profile: base
    # Proxmox downloads this one from its own list.
    template: debian-13-standard
    memory: 512MiB
    start_order: 1
    # A volume keeps its data through a rebuild. With pve-01 joined, `{bind: /tank/media}` mounts a folder of the node.
    mounts: {/srv/files: 20GiB}

hosts:
  pve-01: {is_node: pve-01, tags: [hypervisor], states: [fleetd.node_exporter, fleetd.pve_exporter]}
