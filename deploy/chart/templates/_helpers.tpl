{{/* Takes (list $ NAME). A pod has only its selector's labels, so that a new chart alone restarts nothing. */}}
{{- define "kvfence.metadata" -}}
{{- $root := index . 0 -}}
name: {{ index . 1 }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "kvfence.labels" $root | nindent 2 }}
{{- end }}

{{- define "kvfence.labels" -}}
app.kubernetes.io/part-of: kvfence
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Takes (list $ IMAGE). */}}
{{- define "kvfence.image" -}}
{{- $root := index . 0 }}{{ $image := index . 1 -}}
{{ printf "%s/%s:%s" (trimSuffix "/" $root.Values.image.registry) $image.repository ($image.tag | default $root.Chart.AppVersion) | quote }}
{{- end }}

{{- define "kvfence.kind" -}}
{{ eq .Values.audit.to "volume" | ternary "StatefulSet" "Deployment" }}
{{- end }}

{{- define "kvfence.enginesNamespace" -}}
{{ .Values.engines.namespace | default .Release.Namespace }}
{{- end }}

{{/* Helm would merge a default in values.yaml into the user's own labels. */}}
{{- define "kvfence.enginesSelector" -}}
{{ .Values.engines.selector | default (dict "app" "vllm") | toJson }}
{{- end }}

{{/* A NetworkPolicy's peer. Takes (list NAMESPACE LABELS), with the labels as JSON. */}}
{{- define "kvfence.peer" -}}
{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ index . 0 | quote }}}}, podSelector: {matchLabels: {{ index . 1 }}}}
{{- end }}

{{- define "kvfence.containerSecurity" -}}
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}
