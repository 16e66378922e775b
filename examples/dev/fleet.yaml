# The fleet of `fleetd dev`. Its machines are agent processes, and each has a folder for its `/`.
fleet: {name: dev}

sites:
  here: {local: {}}

vms:
  web-[01:02]: {tags: [web], accept: auto}
  db-01: {tags: [db], pillar: {greeting: Mind the data.}}
