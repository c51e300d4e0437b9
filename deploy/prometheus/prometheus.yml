global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# The rules expect job="orderflow" and a `service` label.
scrape_configs:
  - job_name: orderflow
    static_configs:
      - targets: ["orders:8000"]
        labels: {service: orders}
      - targets: ["warehouse:8000"]
        labels: {service: warehouse}
