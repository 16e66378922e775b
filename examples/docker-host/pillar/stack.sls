{% set image = 'busybox:1.37' %}

fleetd:
  docker:
    daemon:
      log-driver: local
    images:
      - name: {{ image }}
    stacks:
      web:
        services:
          web:
            image: {{ image }}
            command: [busybox, httpd, -f, -p, '80', -h, /www]
            ports: ['8080:80']
            volumes: ['/srv/www:/www:ro,z']
            restart: unless-stopped
