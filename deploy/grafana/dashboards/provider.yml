apiVersion: 1
providers:
  - name: dashboards
    type: file
    options: {path: /etc/grafana/provisioning/dashboards}
