apiVersion: 1
datasources:
  - name: Prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    # Prometheus's scrape_interval, from which Grafana works out the window of a rate.
    jsonData: {timeInterval: 15s}
