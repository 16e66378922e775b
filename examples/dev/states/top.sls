base:
  '*':
    - motd
    - metrics
