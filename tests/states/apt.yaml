- pkg.uptodate: {name: all, refresh: True}
  given: dpkg -i /lab/debs/behind1.deb
  check: dpkg-query -W lab-behind | grep -q 2.0-1
  not_in_salt: in one run with the other cases, it would upgrade their packages too
- pkg.installed: {name: tools, pkgs: [lab-one, lab-two: 1.0-1]}
  check: test "$(dpkg-query -Wf '${db:Status-Abbrev}${Version} ' lab-one lab-two | xargs)" = 'ii 2.0-1 ii 1.0-1'
  tamper: dpkg -i /lab/debs/two2.deb
- pkg.installed: {name: lab-pinned, version: 1.0-1, hold: True}
  check: dpkg-query -Wf '${db:Status-Abbrev}${Version}' lab-pinned | grep -qx 'hi 1.0-1'
  tamper: apt-mark unhold lab-pinned
- pkg.installed: {name: loose, sources: [lab-loose: /lab/loose1.deb], hold: True}
  check: dpkg -s lab-loose | grep -q 'hold ok installed'
  tamper: dpkg --purge --force-hold lab-loose
- pkg.latest: {name: lab-old}
  given: dpkg -i /lab/debs/old1.deb
  check: dpkg-query -W lab-old | grep -q 2.0-1
- pkg.removed: {name: lab-doomed}
  given: dpkg -i /lab/debs/doomed2.deb
  check: dpkg -s lab-doomed | grep -q 'ok config-files'
- pkg.purged: {name: lab-purged}
  given: dpkg -i /lab/debs/purged2.deb; dpkg -r lab-purged
  check: test ! -e /etc/lab-purged.conf
- pkg.held: {name: lab-frozen}
  given: dpkg -i /lab/debs/frozen1.deb; apt-mark unhold lab-frozen
  check: apt-mark showhold | grep -qx lab-frozen
- pkg.unheld: {name: lab-thawed}
  given: dpkg -i /lab/debs/thawed2.deb; apt-mark hold lab-thawed
  check: '! apt-mark showhold | grep -qx lab-thawed'
- pkgrepo.managed: {name: 'deb [signed-by=/etc/apt/keyrings/lab.gpg] file:/lab/signed ./', aptkey: False,
                    file: /etc/apt/sources.list.d/signed.list, key_url: /lab/given.asc}
  given: cp /lab/key.asc /lab/given.asc; rm -f /etc/apt/sources.list.d/signed.list
  check: apt-get update -o APT::Update::Error-Mode=any && apt-cache show lab-signed
- pkgrepo.absent: {name: 'deb [trusted=yes] file:/lab/spare ./'}
  given: ln -sfn debs /lab/spare; echo 'deb [trusted=yes] file:/lab/spare ./' >/etc/apt/sources.list.d/old.list
  check: '! apt-get update --print-uris | grep -q /lab/spare'
- pkgrepo.absent: {name: 'deb [trusted=yes] file:/lab/suite stable contrib'}
  given: for part in main contrib; do mkdir -p /lab/suite/dists/stable/$part/binary-amd64;
    touch /lab/suite/dists/stable/$part/binary-amd64/Packages; done;
    echo 'deb [trusted=yes] file:/lab/suite stable main contrib' >/etc/apt/sources.list.d/suite.list
  check: apt-get update --print-uris >/run/uris; grep -q stable/main /run/uris && ! grep -q stable/contrib /run/uris
  not_in_salt: its repository is only a stub
- pkgrepo.managed: {name: 'deb [signed-by=/etc/apt/keyrings/served.gpg] file:/lab/served ./', keyserver: 'hkp://127.0.0.1:11371',
                    keyid: 0123456789ABCDEF, file: /etc/apt/sources.list.d/served.list}
  given: mkdir -p /lab/pks; cp /lab/key.asc /lab/pks/lookup; systemd-run python3 -m http.server -d /lab -b 127.0.0.1 11371;
    curl --retry 9 --retry-connrefused -I 127.0.0.1:11371
  each_run: failed
  dry_run: would
  says: sent another key
  not_in_salt: Salt asks gpg
