#!/bin/sh
# What a container's first start needs, in place of cloud-init. The server adds calls of these, and the agent's installer.
# A home may be a kept mount or a folder of the node, so nothing that is already there gets another owner.
set -euf
umask 022
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin SYSTEMD_PAGER=cat

refuse() {
  echo "fleetd: $*" >&2
  exit 1
}

warn() {
  echo "fleetd: warning: $*"
}

has_systemd() {
  [ -x /usr/lib/systemd/systemd ] || [ -x /lib/systemd/systemd ]
}

require_systemd_and_glibc() {
  other="give it a template like debian-13-standard or \`agent: false\`, and run \`fleetd vm rebuild\`"
  has_systemd || refuse "its system has no systemd, which the agent needs; $other"
  getconf GNU_LIBC_VERSION >/dev/null 2>&1 || refuse "its system has no glibc, which the agent needs; $other"
}

# The container has only just started. Until its init listens, it would miss the request to shut down too.
await_init() {
  has_systemd || return 0
  deadline=$(($(date +%s) + 120))
  until systemctl show-environment >/dev/null 2>&1; do
    [ "$(date +%s)" -lt "$deadline" ] || refuse "its systemd has not started; see whether it needs \`features: [nesting]\`"
    sleep 0.2
  done
}

# Proxmox's templates are small. With no repository in reach, the first start goes on.
missing=
need() {
  if command -v "$1" >/dev/null; then return 0; fi
  case " $missing " in *" $2 "*) return 0 ;; esac
  timeout 30 systemctl is-system-running --wait >/dev/null 2>&1 || true
  if command -v apt-get >/dev/null; then
    timeout 60 apt-get -qq update && DEBIAN_FRONTEND=noninteractive apt-get -qq --no-install-recommends install "$2"
  else
    timeout 120 dnf -q makecache && dnf -qy install "$2"
  fi >/dev/null 2>&1 && return 0
  missing="$missing $2"
  warn "its users need what could not be installed:$missing; add a \`pkg.installed\` state"
}

add_user() {
  command -v useradd >/dev/null || refuse "its system has no useradd; give it another template or no \`users\`, and run \`fleetd vm rebuild\`"
  if id "$1" >/dev/null 2>&1; then return 0; fi
  # After a rebuild, a home that was kept says which id its user had.
  owner=$(stat -c %u "/home/$1" 2>/dev/null || echo 0)
  if [ "$owner" -lt 1000 ] || getent passwd "$owner" >/dev/null; then owner=$(free_uid); fi
  # A `*` allows no password, but unlike a `!` it lets sshd take a key.
  useradd --create-home --shell /bin/bash --password '*' --uid "$owner" "$1"
}

# One that neither a user nor a kept home has.
free_uid() {
  uid=1000
  while getent passwd "$uid" >/dev/null || [ -n "$(find /home -mindepth 1 -maxdepth 1 -user "$uid" 2>/dev/null)" ]; do
    uid=$((uid + 1))
  done
  echo "$uid"
}

set_password() {
  printf '%s:%s\n' "$1" "$2" | chpasswd --encrypted
}

allow_sudo() {
  need sudo sudo
  for group in sudo wheel; do
    if getent group "$group" >/dev/null; then usermod --append --groups "$group" "$1"; fi
  done
  mkdir -p /etc/sudoers.d
  (umask 337 && add_line /etc/sudoers.d/90-fleetd-users "$1 ALL=(ALL) NOPASSWD:ALL")
}

authorize_key() {
  if ! command -v sshd >/dev/null; then
    need sshd openssh-server
    systemctl --quiet enable sshd.service 2>/dev/null || true
  fi
  mkdir -p /etc/ssh/sshd_config.d
  add_line /etc/ssh/sshd_config.d/50-fleetd.conf "PasswordAuthentication no"

  folder=$(getent passwd "$1" | cut -d: -f6)/.ssh
  if [ -L "$folder" ] || [ -L "$folder/authorized_keys" ]; then refuse "$folder has a link where the keys of $1 belong; remove it"; fi
  [ -e "$folder" ] || install -d -m 700 -o "$1" -g "$(id -g "$1")" "$folder"
  [ -e "$folder/authorized_keys" ] || install -m 600 -o "$1" -g "$(id -g "$1")" /dev/null "$folder/authorized_keys"
  add_line "$folder/authorized_keys" "$2"
}

add_line() {
  if grep -qsxF -- "$2" "$1"; then return 0; fi
  if [ -s "$1" ] && [ -n "$(tail -c 1 "$1")" ]; then echo >>"$1"; fi
  printf '%s\n' "$2" >>"$1"
}
