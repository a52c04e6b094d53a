{{- if not .Values.policyConfigMap }}
{{- $policy := .Values.policy | default dict }}
{{- $router := .Values.router }}
{{- $parsed := $policy }}
{{- if kindIs "string" $policy }}
  {{- $parsed = fromYaml $policy }}
  {{- with $parsed.Error }}
    {{- fail (printf "policy is not a YAML mapping. To give a file, use --set-file policy=policy.yaml. (%s)" .) }}
  {{- end }}
{{- end }}
{{- $upstreams := list $parsed.upstreams }}
{{- range .Values.policyFiles }}
  {{- $upstreams = append $upstreams (fromYaml .).upstreams }}
{{- end }}
{{- $domain := empty .Values.engines.namespace | ternary "" (print "." .Values.engines.namespace) }}
{{- $address := printf "%s:%d" $domain (int .Values.engines.port) }}
{{- $main := dict "url" (print "http://engine" $address) "expand_addresses" true }}
{{- if $router.url }}
  {{- $main = dict "url" $router.url "pods" (print "http://engine-pods" $address) "router" $router.kind }}
{{- end }}
{{- if and (kindIs "map" $policy) (not (compact $upstreams)) }}
  {{- if not .Values.engines.enabled }}
    {{- fail "Set policy.upstreams. With no engines, the chart cannot know the upstream's URL." }}
  {{- end }}
  {{- $policy = set (deepCopy $policy) "upstreams" (dict "main" $main) }}
{{- else if $router.url }}
  {{- /* A `url` is one address or a list, and each may end in /v1 or a slash. */}}
  {{- $url := regexReplaceAll "(/v1)?/?$" $router.url "" | regexQuoteMeta }}
  {{- if not (regexMatch (printf `"url":(\[[^]]*)?"%s(/v1)?/?"` $url) (toJson $upstreams)) }}
    {{- fail (printf "No upstream of the policy has router.url as its url, so requests would go round the router. Make the engines' upstream %s." (toJson $main)) }}
  {{- end }}
{{- end }}
{{- if kindIs "map" $policy }}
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
