base:
  T@hypervisor:
    - hypervisor
