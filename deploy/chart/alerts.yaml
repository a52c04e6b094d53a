groups:
  - name: kvfence
    rules:
      - alert: KvfenceUpstreamLeaking
        expr: max by (upstream) (kvfence_replicas{state="leaking"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.upstream }} shares its cache between tenants. Run kvfence check."

      - alert: KvfenceUpstreamDown
        expr: max by (upstream) (kvfence_replicas{state="down"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A replica of {{ $labels.upstream }} takes no connections, or fails every request."

      - alert: KvfenceUpstreamUnverified
        expr: max by (upstream) (kvfence_replicas{state="unverified"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The canary cannot prove that {{ $labels.upstream }} isolates tenants. Run kvfence check."

      - alert: KvfenceAbsent
        expr: absent(kvfence_store_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No gateway reports metrics."

      - alert: KvfenceStoreDown
        expr: kvfence_store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Redis does not answer, so every request is a miss and limits hold per process."

      - alert: KvfenceDatabaseDown
        expr: kvfence_database_down == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The database is away or takes no writes, so sign-ups and erases fail, and usage waits in memory."

      - alert: KvfencePolicyStale
        expr: kvfence_policy_stale == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The policy's files are rejected, so an older policy is in force. Run kvfence status."

      - alert: KvfenceBrokenSeals
        expr: increase(kvfence_broken_seals_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Entries in Redis were tampered with. Find out who else can write to it."

      - alert: KvfencePartitionsUnmet
        expr: max by (upstream, replica) (kvfence_partitions_unmet) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "engine_tokens cannot be honoured on {{ $labels.replica }}. Run kvfence check."

      - alert: KvfenceConnectorIgnoresSalt
        expr: max by (upstream, replica) (kvfence_plugin_problems{kind="connector"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "A KV connector of {{ $labels.replica }} ignores the salt. Run kvfence check."

      - alert: KvfencePluginProblem
        expr: max by (upstream, replica, kind) (kvfence_plugin_problems{kind!="connector"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The vLLM plugin on {{ $labels.replica }} reports a problem: {{ $labels.kind }}. Run kvfence check."

      - alert: KvfenceBudgetLow
        expr: max by (tenant, key_id, budget) (kvfence_budget_used_ratio) >= 0.8
        labels: {severity: info}
        annotations:
          summary: "A {{ $labels.budget }} in {{ $labels.tenant }} has reached 80%. Run kvfence status."

      - alert: KvfenceBudgetSpent
        expr: max by (tenant, key_id, budget) (kvfence_budget_spent) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.budget }} in {{ $labels.tenant }} refuses requests. Run kvfence status."

      - alert: KvfenceAuditRecordsLost
        expr: increase(kvfence_audit_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The audit sink is blocked or failing."

      - alert: KvfenceServerErrors
        expr: sum(rate(kvfence_requests_total{status=~"5.."}[5m])) / sum(rate(kvfence_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests fail."

      - alert: KvfenceQueueSlow
        expr: histogram_quantile(0.95, sum by (le, upstream) (rate(kvfence_queue_wait_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait over 5 s for {{ $labels.upstream }}."
