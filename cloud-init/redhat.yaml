#cloud-config
# First boot on Fedora, RHEL and their kin. fleetd adds the host name, the users and the agent.
ssh_pwauth: false
# Makes the fully qualified name resolve, without rewriting the rest of /etc/hosts at each boot.
manage_etc_hosts: localhost
# This family would otherwise take the long name as the host name, unlike Debian.
prefer_fqdn_over_hostname: false
