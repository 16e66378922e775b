# Three Proxmox nodes with Ceph: web servers that are spread over them, a database under HA, nightly backups, and
# Home Assistant as an appliance.
#
#   1. Put your own values under `vars`, and your own addresses and storages below.
#   2. fleetd secret set pve-token
#   3. fleetd doctor, which names the privileges that HA, backups and the pool need
#   4. fleetd doctor --exercise, to see every operation work on your cluster first
#   5. fleetd apply

vars:
  server: 192.0.2.5
  url: https://pve-01.lab.example:8006
  fingerprint: "0000000000000000000000000000000000000000000000000000000000000000"
  # An existing template, with its disk on Ceph so that every node can clone it.
  debian: debian-13
  # From Home Assistant's page of releases: the image for KVM, and the checksum of that very file.
  haos_url: https://downloads.example/haos_ova.qcow2.xz
  haos_sha256: "0000000000000000000000000000000000000000000000000000000000000000"
  ssh_key: ssh-ed25519 AAAA-put-your-own-key-here

fleet: {name: cluster, domain: lab.example, server: "${server}"}

sites:
  pve:
    proxmox:
      url: ${url}
      token: !secret pve-token
      fingerprint: ${fingerprint}
      storage: ceph
      iso_storage: cephfs
      pools: [production]
      backups:
        nightly: {schedule: "02:30", storage: backups, keep: {daily: 7, weekly: 4}}

networks:
  lan: {bridge: vmbr0, cidr: 192.0.2.0/24, gateway: 192.0.2.1, dns: [192.0.2.1]}

templates:
  haos: {url: "${haos_url}", sha256: "${haos_sha256}"}

profiles:
  debian:
    template: ${debian}
    network: lan
    pool: production
    cores: 2
    memory: 2GiB
    disk: {size: 20GiB, discard: true, ssd: true, iothread: true}
    users: [{name: ops, sudo: true, ssh_keys: ["${ssh_key}"]}]
    accept: auto
    backup: nightly

vms:
  # One on each node, at 192.0.2.11, .12 and .13.
  web-[01:03]:
    profile: debian
    description: Front end
    ip: 192.0.2.11
    tags: [web]
    after: T@db
    cloud_init:
      write_files:
        - {path: /etc/web-member, content: "${vm.index} ${vm.name} ${vm.ip}\n"}

  # `fleetd vm rebuild db` gives it a new system, and keeps `data`.
  db:
    profile: debian
    ip: 192.0.2.20
    memory: 8GiB
    tags: [db]
    disks:
      data: {size: 100GiB, discard: true, iothread: true}
      scratch: {size: 20GiB, backup: false}
    ha: {state: started, nodes: [pve-01, pve-02]}

  # It runs neither cloud-init nor an agent. Its Zigbee stick is a mapping of the cluster, which keeps it on that node.
  home-assistant:
    template: haos
    cloud_init: false
    firmware: uefi
    network: lan
    cores: 2
    memory: 4GiB
    disk: 32GiB
    usb: [zigbee]
    start_at_boot: true
    backup: nightly
