{{- /* The mistakes that values.schema.json cannot put into words. */}}
{{- with .Values }}
{{- if not .image.registry }}
  {{- fail "Set image.registry to where you pushed the kvfence image, such as registry.example.com." }}
{{- end }}
{{- if ne (eq .audit.to "claim") (not (empty .audit.claim)) }}
  {{- fail "`audit.to: claim` and audit.claim, the name of a ReadWriteMany claim, go together. Set both, or neither." }}
{{- end }}
{{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
  {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas." }}
{{- end }}
{{- if and .autoscaling.enabled (not (dig "requests" "cpu" "" (.resources | default dict))) }}
  {{- fail "Autoscaling needs resources.requests.cpu, of which autoscaling.cpuPercent is a share." }}
{{- end }}
{{- if and .policyConfigMap (or .policy .policyFiles) }}
  {{- fail "policyConfigMap takes the place of policy and policyFiles. Set one or the other." }}
{{- end }}
{{- if hasKey .policyFiles "policy.yaml" }}
  {{- fail "policyFiles may not hold policy.yaml. Give it as policy: --set-file policy=policy.yaml." }}
{{- end }}
{{- if and (or .router.selector .router.url .router.kind) (not (and .router.selector .router.url .router.kind)) }}
  {{- fail "router.url, router.kind and router.selector go together. Set all three, or none." }}
{{- end }}
{{- if and (not .engines.enabled) (or .vllm.enabled .router.selector) }}
  {{- fail "vllm and router need engines.enabled, which keeps others away from the engines." }}
{{- end }}
{{- if and .vllm.enabled (ne (include "kvfence.enginesNamespace" $) $.Release.Namespace) }}
  {{- fail "The chart's vLLM runs in the release's namespace. Unset engines.namespace, or vllm.enabled." }}
{{- end }}
{{- if and .serviceMonitor.enabled .tlsSecret (not .serviceMonitor.tlsConfig) }}
  {{- fail "With tlsSecret, set serviceMonitor.tlsConfig.serverName to a name in the certificate." }}
{{- end }}
{{- if hasKey .podLabels "app" }}
  {{- fail "podLabels may not set `app`, by which the Service and the NetworkPolicies find the gateway." }}
{{- end }}
{{- $owners := dict "SECRET" "secrets.secret" "PREVIOUS_SECRET" "secrets.previousSecret" "ADMIN_KEY" "secrets.adminKey"
  "REDIS_URL" "secrets.redisUrl" "DATABASE_URL" "secrets.databaseUrl" "OIDC_CLIENT_SECRET" "secrets.oidcClientSecret"
  "GRACE_SECONDS" "drain.graceSeconds" "AUDIT_LOG" "audit.to" "TLS_CERT" "tlsSecret" "TLS_KEY" "tlsSecret"
  "POLICY" "policy" "LISTEN" "service.port" "ADMIN_LISTEN" "networkPolicy.monitoring" }}
{{- range $name, $_ := .env }}
  {{- $owner := get $owners ($name | trimPrefix "KVFENCE_" | trimSuffix "_FILE") }}
  {{- if and $owner (hasPrefix "KVFENCE_" $name) }}
    {{- fail (printf "The chart sets %s itself. Take it out of env, and use %s." $name $owner) }}
  {{- end }}
{{- end }}
{{- end }}
