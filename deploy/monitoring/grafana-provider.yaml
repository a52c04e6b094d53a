apiVersion: 1
providers:
  - name: kvfence
    options: {path: /etc/grafana/dashboards}
