/srv/www/index.html:
  file.managed:
    - contents: Hello from {{ grains.id }}
    - makedirs: True
    - require_in:
      - docker_compose: fleetd-docker-stack-web

web:
  catalog.registered:
    - port: 8080
    - scrape: False
    - check: {http: 'http://localhost:8080/', interval: 10s}
