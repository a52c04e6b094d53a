rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: a leak that one of two gateways sees fires at once, and clears
    interval: 1m
    input_series:
      - {series: 'kvfence_replicas{instance="1", upstream="main", state="leaking"}', values: 0 1 0}
      - {series: 'kvfence_replicas{instance="2", upstream="main", state="leaking"}', values: 0 0 0}
      - {series: 'kvfence_replicas{instance="2", upstream="main", state="isolated"}', values: 1 1 1}
    alert_rule_test:
      - {eval_time: 0m, alertname: KvfenceUpstreamLeaking, exp_alerts: []}
      - eval_time: 1m
        alertname: KvfenceUpstreamLeaking
        exp_alerts:
          - exp_labels: {upstream: main, severity: critical}
            exp_annotations: {summary: main shares its cache between tenants. Run kvfence check.}
      - {eval_time: 2m, alertname: KvfenceUpstreamLeaking, exp_alerts: []}
