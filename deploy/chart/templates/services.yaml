apiVersion: v1
kind: Service
metadata:
  {{- include "kvfence.metadata" (list . "kvfence") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {app: kvfence}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
# Apart from the tenants' Service, so that no load balancer publishes it. A pod that drains is still scraped.
apiVersion: v1
kind: Service
metadata:
  {{- include "kvfence.metadata" (list . "kvfence-admin") | nindent 2 }}
    app.kubernetes.io/component: admin
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: kvfence}
  ports:
    - {name: admin, port: 8081, targetPort: admin}
{{- if .Values.engines.enabled }}
{{- range list "engine" "engine-pods" }}
---
# It is headless, so that the gateway finds each pod, and checks each on its own.
apiVersion: v1
kind: Service
metadata:
  name: {{ . }}
  namespace: {{ include "kvfence.enginesNamespace" $ }}
  labels:
    {{- include "kvfence.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  {{- if eq . "engine-pods" }}
  # The gateway must know a pod before a router sends it a request.
  publishNotReadyAddresses: true
  {{- end }}
  selector: {{ include "kvfence.enginesSelector" $ }}
  ports:
    - {name: http, port: {{ $.Values.engines.port }}}
{{- end }}
{{- end }}
