# The guest is permissive: these show the policy and the labels, and nothing is enforced.

- selinux.fcontext_policy_present: {name: '/srv/www(/.*)?', sel_type: httpd_sys_rw_content_t}
  check: matchpathcon /srv/www/a | grep -q httpd_sys_rw_content_t
  tamper: semanage fcontext --modify --type etc_t '/srv/www(/.*)?'
- selinux.fcontext_policy_applied: {name: /srv/www, recursive: True}
  given: mkdir -p /srv/www; touch /srv/www/a; chcon system_u:object_r:etc_t:s0 /srv/www/a
  check: stat -c %C /srv/www/a | grep -q httpd_sys_rw_content_t
- selinux.boolean: {name: httpd_can_network_connect, value: True, persist: True}
  check: getsebool httpd_can_network_connect | grep -q 'on$'
  tamper: setsebool httpd_can_network_connect off
