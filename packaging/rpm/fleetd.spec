# packaging/pack gives this the files, already built and laid out.
%global __os_install_post %{nil}
%global _build_id_links none
%global debug_package %{nil}

Name: fleetd
Version: %{fleetd_version}
Release: %{fleetd_revision}
Summary: Server that provisions, configures and discovers VMs
License: MIT OR Apache-2.0
Requires(post): systemd
Requires(preun): systemd
Recommends: git-core

%description
fleetd creates VMs on Proxmox and libvirt, enrols their agents, applies Salt
states to them, and tells Prometheus about their exporters.

%package agent
Summary: Agent that links a machine to its fleetd server
Requires(post): systemd
Requires(preun): systemd

%description agent
The agent dials its server over QUIC, applies this machine's states, and
reports its services. It starts once /etc/fleetd/agent.yaml exists.

%install
for package in fleetd fleetd-agent; do
  install -Dm644 -t %{buildroot}/usr/share/licenses/$package "%{repository}"/LICENSE-*
  cp -r "%{staged}/$package/." %{buildroot}/usr
  (cd "%{staged}/$package" && find . -type f ! -path './share/doc/*' ! -path './lib/fleetd/*' | cut -c2- | sed 's,^,/usr,') >$package.files
done

%post
systemd-sysusers fleetd.conf
systemd-tmpfiles --create fleetd.conf
if [ "$1" = 1 ]; then systemctl --quiet preset fleetd.service || :; fi
if [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi

%preun
if [ "$1" = 0 ]; then
  if [ -d /run/systemd/system ]; then systemctl stop fleetd.service || :; fi
  systemctl --quiet disable fleetd.service || :
fi

%postun
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  if [ "$1" != 0 ]; then systemctl try-restart fleetd.service || :; fi
fi

%post agent
# Most presets would disable it, and so lose a machine that has enrolled. It starts only once it has its settings.
if [ "$1" = 1 ]; then systemctl --quiet enable fleetd-agent.service || :; fi
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  if [ "$1" = 1 ]; then systemctl restart fleetd-agent.service || :; fi
fi

%preun agent
if [ "$1" = 0 ]; then
  if [ -d /run/systemd/system ]; then systemctl stop fleetd-agent.service || :; fi
  systemctl --quiet disable fleetd-agent.service || :
fi

%postun agent
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  # An agent that is installing this update restarts itself once it has reported.
  if [ "$1" != 0 ] && [ -z "${FLEETD_AGENT_IS_PATCHING:-}" ]; then systemctl try-restart fleetd-agent.service || :; fi
fi

%files -f fleetd.files
/usr/lib/fleetd
%doc /usr/share/doc/fleetd
%license /usr/share/licenses/fleetd

%files agent -f fleetd-agent.files
%doc /usr/share/doc/fleetd-agent
%license /usr/share/licenses/fleetd-agent
