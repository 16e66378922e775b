# An existing machine that runs a Compose stack, which pillar/stack.sls describes.
#
#   1. Put in the address at which it reaches the fleetd server.
#   2. fleetd publish, then fleetd join docker-01 --ssh root@docker-01

fleet: {name: docker-host, server: 192.0.2.5}

hosts:
  docker-01:
    states: [fleetd.node_exporter, fleetd.docker, web]
