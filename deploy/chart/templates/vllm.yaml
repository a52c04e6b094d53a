{{- with .Values.vllm }}
{{- if .enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvfence.metadata" (list $ "vllm") | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  # A pod more would wait for another's GPU.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  # The first start pulls a large image, and downloads the model.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {{ include "kvfence.enginesSelector" $ }}
  template:
    metadata:
      labels: {{ include "kvfence.enginesSelector" $ }}
    spec:
      automountServiceAccountToken: false
      # Any Service named vllm would otherwise set VLLM_PORT to a URL, and vLLM would not start.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $.Values.drain.delaySeconds $.Values.drain.graceSeconds 30 }}
      {{- range $name, $value := merge (pick . "nodeSelector" "tolerations") (pick $.Values "imagePullSecrets") }}
      {{- if $value }}
      {{ $name }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      containers:
        - name: vllm
          image: {{ include "kvfence.image" (list $ .image) }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - {{ quote .model }}
            - --port={{ $.Values.engines.port }}
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - --shutdown-timeout={{ $.Values.drain.graceSeconds }}
            {{- range .args }}
            - {{ toJson . }}
            {{- end }}
          {{- with .envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ $.Values.engines.port }}}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, "{{ int $.Values.drain.delaySeconds }}"]
          {{- /* Helm would merge a default in values.yaml with another maker's GPU. Only a device's name has a slash. */}}
          {{- $resources := deepCopy .resources }}
          {{- $names := keys (.resources.limits | default dict) (.resources.requests | default dict) | join " " }}
          {{- if not (or .resources.claims (contains "/" $names)) }}
            {{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
          {{- end }}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /root/.cache/huggingface}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
        {{- if .modelsClaim }}
        - {name: models, persistentVolumeClaim: {claimName: {{ quote .modelsClaim }}}}
        {{- else }}
        - {name: models, emptyDir: {}}
        {{- end }}
{{- end }}
{{- end }}
