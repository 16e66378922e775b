# Two VMs under libvirt on your own machine: one with states, and one with no agent and a playbook.
#
#   1. Save a Debian cloud image here as debian.qcow2, and put in your ssh key.
#   2. fleetd server, as a member of the group libvirt
#   3. fleetd doctor, then fleetd apply

vars:
  uri: qemu:///system
  bridge: default
  ssh_key: ssh-ed25519 AAAA-put-your-own-key-here

fleet: {name: laptop, server: 192.168.122.1}

sites:
  kvm: {libvirt: {uri: "${uri}"}}

networks:
  nat: {bridge: "${bridge}"}

templates:
  debian: {file: debian.qcow2}

profiles:
  debian:
    template: debian
    clone: linked
    network: nat
    memory: 1GiB
    disk: 10GiB
    users: [{name: ops, sudo: true, ssh_keys: ["${ssh_key}"]}]

vms:
  work: {profile: debian, accept: auto, states: [fleetd.node_exporter]}
  play:
    profile: debian
    agent: false
    ansible: {playbook: ansible/site.yml, vars: {greeting: Hello}}
