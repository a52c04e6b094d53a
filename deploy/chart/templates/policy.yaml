{{- if not .Values.policyConfigMap }}
{{- $policy := .Values.policy | default dict }}
{{- if kindIs "map" $policy }}
  {{- $files := values .Values.policyFiles | join "\n" }}
  {{- if not (or $policy.upstreams (regexMatch "(?m)^\\x{FEFF}?upstreams:" $files)) }}
    {{- if or .Values.router.selector (not .Values.engines.enabled) }}
      {{- fail "Set policy.upstreams. With a router, or with no engines, the chart cannot know the upstream's URL." }}
    {{- end }}
    {{- $host := list "engine" .Values.engines.namespace | compact | join "." }}
    {{- $main := dict "url" (printf "http://%s:%d" $host (int .Values.engines.port)) "expand_addresses" true }}
    {{- $policy = set (deepCopy $policy) "upstreams" (dict "main" $main) }}
  {{- end }}
  {{- $policy = printf "%s\n" (toYaml $policy) }}
{{- end }}
# The pods carry no checksum of this, so an edit is reloaded and restarts nothing.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvfence.metadata" (list . "kvfence-policy") | nindent 2 }}
data:
  {{- set (deepCopy .Values.policyFiles) "policy.yaml" $policy | toYaml | nindent 2 }}
  # Ends the last file, whose line end would otherwise be trimmed.
{{- end }}
