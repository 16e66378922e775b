# To declare your first VM, remove the `#` that starts each line below, and put in your own values.

fleet:
  name: starter
#  server: 192.0.2.5                  # the name or address at which VMs reach the fleetd server

#sites:
#  pve:
#    proxmox:
#      url: https://pve-01.example:8006
#      token: !secret pve-token       # fleetd secret set pve-token
#      fingerprint: "00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00"
#      storage: local-lvm

#networks:
#  lan: {bridge: vmbr0, cidr: 192.0.2.0/24, gateway: 192.0.2.1, dns: [192.0.2.1]}

#profiles:
#  base:
#    template: debian-13              # a Proxmox template made from a cloud image
#    cores: 1
#    memory: 1GiB
#    disk: 10GiB
#    network: lan
#    users: [{name: ops, sudo: true, ssh_keys: []}]

#vms:
#  vm-01: {profile: base, ip: 192.0.2.99}
