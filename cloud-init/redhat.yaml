#cloud-config
# First boot on Fedora, RHEL and their kin. fleetd adds the host name, the users and the agent.
ssh_pwauth: false
# Makes the fully qualified name resolve, without rewriting the rest of /etc/hosts at each boot.
manage_etc_hosts: localhost
# This family would otherwise take the long name as the host name, unlike Debian.
prefer_fqdn_over_hostname: false
# The hypervisor asks the guest agent for addresses and for a clean shutdown. With no repository in reach, boot goes on.
runcmd:
  - |
    if [ -e /dev/virtio-ports/org.qemu.guest_agent.0 ] && ! command -v qemu-ga >/dev/null; then
      timeout 120 dnf -q makecache && dnf -qy install qemu-guest-agent &&
        systemctl start --no-block qemu-guest-agent
    fi || true
