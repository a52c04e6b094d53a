global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: kvfence
    # The gateway asks for it only while an operator is confined. docs/monitoring.md says how to issue it.
    authorization: {credentials_file: metrics-key}
    static_configs:
      - targets: ["kvfence:8081"]
