{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $namespace := include "kvfence.enginesNamespace" $ }}
{{- $gateway := include "kvfence.peer" (list $.Release.Namespace "{app: kvfence}") }}
{{- $engines := include "kvfence.peer" (list $namespace (include "kvfence.enginesSelector" $)) }}
{{- $router := include "kvfence.peer" (list $namespace (toJson $.Values.router.selector)) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvfence.metadata" (list $ "kvfence") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app: kvfence}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: 8080}]
      {{- with .clients }}
      from: {{ toJson . }}
      {{- end }}
    {{- /* A rule with no peers would let in everyone. */}}
    {{- with .monitoring }}
    - ports: [{port: 8081}]
      from: {{ toJson . }}
    {{- end }}
  {{- with .egress }}
  egress:
    # To any address, since a node's own DNS cache is not a pod.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- if $.Values.redis.enabled }}
    - ports: [{port: 6379}]
      to: [{{ include "kvfence.peer" (list $.Release.Namespace "{app: kvfence-redis}") }}]
    {{- end }}
    {{- if $.Values.engines.enabled }}
    - ports: [{port: {{ $.Values.engines.port }}}]
      to: [{{ $engines }}]
    {{- end }}
    {{- if $.Values.router.selector }}
    - ports: [{port: {{ $.Values.router.port }}}]
      to: [{{ $router }}]
    {{- end }}
    {{- range . }}
    - {{ toJson . }}
    {{- end }}
  {{- end }}
{{- if $.Values.redis.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvfence.metadata" (list $ "kvfence-redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app: kvfence-redis}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from: [{{ $gateway }}]
{{- end }}
{{- if $.Values.engines.enabled }}
---
# Whoever reaches an engine directly chooses their own salt.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvfence-backends
  namespace: {{ $namespace }}
  labels:
    {{- include "kvfence.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ include "kvfence.enginesSelector" $ }}
  policyTypes: [Ingress]
  ingress:
    # An engine's ranks talk to each other, and a router reads their events, on ports of their own choosing.
    - from:
        - {{ $engines }}
        {{- if $.Values.router.selector }}
        - {{ $router }}
        {{- end }}
    - ports: [{port: {{ $.Values.engines.port }}}]
      from:
        - {{ $gateway }}
        {{- range .engineScrapers }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- if $.Values.router.selector }}
---
# So does whoever reaches the router.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvfence-router
  namespace: {{ $namespace }}
  labels:
    {{- include "kvfence.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ toJson $.Values.router.selector }}
  policyTypes: [Ingress]
  ingress:
    # Engines may push their KV events to it.
    - from: [{{ $engines }}, {{ $router }}]
    - ports: [{port: {{ $.Values.router.port }}}]
      from: [{{ $gateway }}]
    {{- if and .monitoring (ne (int $.Values.router.metricsPort) (int $.Values.router.port)) }}
    - ports: [{port: {{ $.Values.router.metricsPort }}}]
      from: {{ toJson .monitoring }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
