{{- $audit := .Values.audit }}
{{- $secretFiles := dict "SECRET" "secret" "ADMIN_KEY" "adminKey" "DATABASE_URL" "databaseUrl" "REDIS_URL" "redisUrl" }}
apiVersion: apps/v1
kind: {{ include "kvfence.kind" . }}
metadata:
  {{- include "kvfence.metadata" (list . "kvfence") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # Time for load balancers to take up a new pod before the next old one stops. Some Kubernetes releases skip it in a
  # Parallel StatefulSet's rollout, and then only the old pod's preStop delay covers that time.
  minReadySeconds: {{ .Values.drain.delaySeconds }}
  {{- if eq $audit.to "volume" }}
  serviceName: kvfence-admin
  # A pod that drains for minutes must not hold up a scale-up. A rollout still takes one pod at a time.
  podManagementPolicy: Parallel
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: audit
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $audit.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $audit.size }}}
  {{- else }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- end }}
  selector:
    matchLabels: {app: kvfence}
  template:
    metadata:
      labels: {{ merge (dict "app" "kvfence") .Values.podLabels | toJson }}
      {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "8081" "prometheus.io/scheme" (empty .Values.tlsSecret | ternary "http" "https") }}
      annotations: {{ merge (dict) .Values.podAnnotations (.Values.serviceMonitor.enabled | ternary (dict) $scrape) | toJson }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The delay, the gateway's own grace, and then time to save the ledger and close the audit log.
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.graceSeconds 30 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: kvfence}
      {{- range $name, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- if $value }}
      {{ $name }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      containers:
        - name: kvfence
          image: {{ include "kvfence.image" (list . .Values.image) }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- with .Values.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          env:
            - {name: KVFENCE_ADMIN_LISTEN, value: "0.0.0.0:8081"}
            - {name: KVFENCE_GRACE_SECONDS, value: "{{ int .Values.drain.graceSeconds }}"}
            {{- range $variable, $name := $secretFiles }}
            - {name: KVFENCE_{{ $variable }}_FILE, value: /run/secrets/kvfence/{{ $name }}}
            {{- end }}
            {{- range $variable, $name := dict "PREVIOUS_SECRET" "previousSecret" "OIDC_CLIENT_SECRET" "oidcClientSecret" }}
            - name: KVFENCE_{{ $variable }}
              valueFrom:
                secretKeyRef: {{ merge (dict "optional" true) (get $.Values.secrets $name) | toJson }}
            {{- end }}
            {{- if ne $audit.to "stdout" }}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: KVFENCE_AUDIT_LOG, value: /var/lib/kvfence/$(POD_NAME).jsonl}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: KVFENCE_TLS_CERT, value: /run/secrets/tls/tls.crt}
            - {name: KVFENCE_TLS_KEY, value: /run/secrets/tls/tls.key}
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | toJson }}}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
          {{- $scheme := empty .Values.tlsSecret | ternary "HTTP" "HTTPS" }}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # After SIGTERM new requests are refused at once, so the pod must leave the Service first.
            preStop:
              exec:
                command: [sleep, "{{ int .Values.drain.delaySeconds }}"]
          resources: {{ toJson .Values.resources }}
          securityContext:
            {{- include "kvfence.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: policy, mountPath: /etc/kvfence, readOnly: true}
            - {name: secrets, mountPath: /run/secrets/kvfence, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if ne $audit.to "stdout" }}
            - {name: audit, mountPath: /var/lib/kvfence}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /run/secrets/tls, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: policy, configMap: {name: {{ .Values.policyConfigMap | default "kvfence-policy" | quote }}}}
        - name: secrets
          projected:
            sources:
              {{- range $_, $name := $secretFiles }}
              {{- $from := get $.Values.secrets $name }}
              - secret: {name: {{ quote $from.name }}, items: [{key: {{ quote $from.key }}, path: {{ $name }}}]}
              {{- end }}
        - {name: tmp, emptyDir: {sizeLimit: 2Gi}}
        {{- with $audit.claim }}
        - {name: audit, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
