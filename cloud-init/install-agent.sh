#!/bin/sh
# Installs the fleetd agent from its server and starts it. Both first boot and `fleetd join` run this.
#
#   FLEETD_ID          this machine's name
#   FLEETD_SERVERS     HOST:PORT, or several with spaces between
#   FLEETD_SERVER_KEY  the server's fingerprint
#   FLEETD_AGENTS      ARCHITECTURE=SHA256 for each agent that the server has
#   FLEETD_TOKEN       a single-use token
#   FLEETD_START       `later` leaves the agent to the next boot
set -euf
umask 022

fail() {
  echo "fleetd: $*" >&2
  exit 1
}

fetch() {
  if command -v curl >/dev/null; then
    curl --fail --silent --show-error --globoff --noproxy '*' --connect-timeout 10 --max-time 600 --output "$2" "$1"
  elif command -v wget >/dev/null; then
    wget --quiet --no-proxy --tries 1 --timeout 30 --output-document "$2" "$1"
  else
    no_proxy='*' python3 -c 'import shutil, sys, urllib.request as r
with open(sys.argv[2], "wb") as out: shutil.copyfileobj(r.urlopen(sys.argv[1], timeout=30), out)' "$1" "$2"
  fi
}

# The download is plain HTTP. The checksum came with this script, by a way that is already trusted.
download() {
  for server in $FLEETD_SERVERS; do
    fetch "http://$server/agent/$checksum" "$1" || continue
    echo "$checksum  $1" | sha256sum --check --status && return 0
    echo "fleetd: the agent from $server has the wrong checksum" >&2
  done
  return 1
}

install_agent() {
  checksum=
  for agent in $FLEETD_AGENTS; do
    [ "${agent%=*}" != "$(uname -m)" ] || checksum=${agent#*=}
  done
  [ -n "$checksum" ] || fail "the server has no agent for $(uname -m); put fleetd-agent-$(uname -m) in its agent-dir"

  command -v curl >/dev/null || command -v wget >/dev/null || command -v python3 >/dev/null ||
    fail "this machine has no curl, wget or python3 to fetch the agent with; install one"

  mkdir -p /usr/local/bin
  staged=$(mktemp /usr/local/bin/.fleetd-agent.XXXXXX)
  trap 'rm -f "$staged"' EXIT
  deadline=$(($(date +%s) + 600))
  until download "$staged"; do
    [ "$(date +%s)" -lt "$deadline" ] || fail "cannot download the agent from $FLEETD_SERVERS; is its TCP port open?"
    sleep 3
  done
  chmod 755 "$staged"
  "$staged" --version || fail "the server's agent does not run here; use one from a package or packaging/build, which needs only glibc 2.17"
  mv "$staged" /usr/local/bin/fleetd-agent
  cat >/etc/systemd/system/fleetd-agent.service <<'UNIT'
@AGENT_UNIT@
UNIT
  relabel /usr/local/bin/fleetd-agent /etc/systemd/system/fleetd-agent.service
  systemctl daemon-reload
}

relabel() {
  if command -v restorecon >/dev/null; then restorecon -R "$@"; fi
}

[ "$(id -u)" = 0 ] || fail "run this as root"
[ -d /run/systemd/system ] || fail "this machine does not run systemd; start fleetd-agent by hand"

# A machine that has the package keeps it.
[ -x /usr/bin/fleetd-agent ] || install_agent

mkdir -p /etc/fleetd/services.d
(
  umask 077
  {
    echo "id: '$FLEETD_ID'"
    echo "server:"
    for server in $FLEETD_SERVERS; do echo "  - '$server'"; done
    echo "server-key: '$FLEETD_SERVER_KEY'"
    echo "token: '$FLEETD_TOKEN'"
  } >/etc/fleetd/agent.yaml.new
  mv /etc/fleetd/agent.yaml.new /etc/fleetd/agent.yaml
)
relabel /etc/fleetd

systemctl enable --quiet fleetd-agent.service
[ "${FLEETD_START:-now}" = later ] || systemctl restart --no-block fleetd-agent.service
echo "fleetd: the agent is installed; follow it with: journalctl -u fleetd-agent"
