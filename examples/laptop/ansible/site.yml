- hosts: all
  become: true
  tasks:
    - name: Greet those who log in
      ansible.builtin.copy:
        dest: /etc/motd
        content: "{{ greeting }} from {{ inventory_hostname }}\n"
        mode: "0644"
