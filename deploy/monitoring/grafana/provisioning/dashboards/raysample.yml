apiVersion: 1
providers:
  - name: raysample
    type: file
    options:
      path: /etc/grafana/dashboards
