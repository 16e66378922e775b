base:
  docker-01:
    - stack
