/etc/motd:
  file.managed:
    - source: salt://motd/motd.jinja
    - template: jinja
    - mode: '0644'

note the change:
  cmd.run:
    - name: date >>var/log/motd-changes
    - onchanges:
      - file: /etc/motd
