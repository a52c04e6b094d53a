rule_files: [../../deploy/chart/alerts.yaml]
tests:
  - name: a policy that stays stale fires, and clears
    interval: 1m
    input_series:
      - {series: 'kvfence_policy_stale{instance="1"}', values: 0 1 1 1 0}
    alert_rule_test:
      - {eval_time: 1m, alertname: KvfencePolicyStale, exp_alerts: []}
      - eval_time: 3m
        alertname: KvfencePolicyStale
        exp_alerts:
          - exp_labels: {instance: "1", severity: critical}
            exp_annotations: {summary: "The policy's files are rejected, so an older policy is in force. Run kvfence status."}
      - {eval_time: 4m, alertname: KvfencePolicyStale, exp_alerts: []}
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
  - name: a connector that ignores the salt fires at once, and the plugin's other problems if they last
    interval: 1m
    input_series:
      - {series: 'kvfence_plugin_problems{upstream="main", replica="r", kind="connector"}', values: 0 1 1 1 0}
      - {series: 'kvfence_plugin_problems{upstream="main", replica="r", kind="inactive"}', values: 0 1 1 1 0}
      - {series: 'kvfence_plugin_problems{upstream="main", replica="r", kind="unsalted"}', values: 0 0 0 0 0}
    alert_rule_test:
      - eval_time: 1m
        alertname: KvfenceConnectorIgnoresSalt
        exp_alerts:
          - exp_labels: {upstream: main, replica: r, severity: critical}
            exp_annotations: {summary: A KV connector of r ignores the salt. Run kvfence check.}
      - {eval_time: 1m, alertname: KvfencePluginProblem, exp_alerts: []}
      - eval_time: 3m
        alertname: KvfencePluginProblem
        exp_alerts:
          - exp_labels: {upstream: main, replica: r, kind: inactive, severity: warning}
            exp_annotations: {summary: "The vLLM plugin on r reports a problem: inactive. Run kvfence check."}
      - {eval_time: 4m, alertname: KvfencePluginProblem, exp_alerts: []}
  - name: a budget warns at 80%, and again when it refuses
    interval: 1m
    input_series:
      - {series: 'kvfence_budget_used_ratio{tenant="a", budget="cost_per_month"}', values: 0.79 0.8 0.99 0.99 0.99}
      - {series: 'kvfence_budget_spent{tenant="a", budget="cost_per_month"}', values: 0 0 1 1 1}
    alert_rule_test:
      - {eval_time: 0m, alertname: KvfenceBudgetLow, exp_alerts: []}
      - eval_time: 1m
        alertname: KvfenceBudgetLow
        exp_alerts:
          - exp_labels: {tenant: a, budget: cost_per_month, severity: info}
            exp_annotations: {summary: A cost_per_month in a has reached 80%. Run kvfence status.}
      - {eval_time: 1m, alertname: KvfenceBudgetSpent, exp_alerts: []}
      - eval_time: 4m
        alertname: KvfenceBudgetSpent
        exp_alerts:
          - exp_labels: {tenant: a, budget: cost_per_month, severity: warning}
            exp_annotations: {summary: A cost_per_month in a refuses requests. Run kvfence status.}
