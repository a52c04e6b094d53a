{{- with .Values.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: kvfence
  namespace: {{ $.Release.Namespace }}
  labels: {{ merge (dict) .labels (include "kvfence.labels" $ | fromYaml) | toJson }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/part-of: kvfence, app.kubernetes.io/component: admin}
  endpoints:
    - port: admin
      interval: {{ .interval }}
      {{- with .bearerKey }}
      authorization: {type: Bearer, credentials: {{ toJson . }}}
      {{- end }}
      {{- if $.Values.tlsSecret }}
      scheme: https
      tlsConfig: {{ toJson .tlsConfig }}
      {{- end }}
{{- end }}
{{- end }}
{{- with .Values.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kvfence
  namespace: {{ $.Release.Namespace }}
  labels: {{ merge (dict) .labels (include "kvfence.labels" $ | fromYaml) | toJson }}
spec:
  {{- $.Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}
