#cloud-config
# First boot on Debian, Ubuntu and their kin. fleetd adds the host name, the users and the agent.
ssh_pwauth: false
# Makes the fully qualified name resolve, without rewriting the rest of /etc/hosts at each boot.
manage_etc_hosts: localhost
# The hypervisor asks the guest agent for addresses and for a clean shutdown. With no repository in reach, boot goes on.
runcmd:
  - |
    if [ -e /dev/virtio-ports/org.qemu.guest_agent.0 ] && ! command -v qemu-ga >/dev/null; then
      timeout 60 apt-get -qq update &&
        DEBIAN_FRONTEND=noninteractive apt-get -qq --no-install-recommends install qemu-guest-agent &&
        systemctl start --no-block qemu-guest-agent
    fi || true
