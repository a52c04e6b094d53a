{{- if .Values.redis.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvfence.metadata" (list . "kvfence-redis") | nindent 2 }}
spec:
  # Never two at once: an erase would reach only one of them.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: kvfence-redis}
  template:
    metadata:
      labels: {app: kvfence-redis}
    spec:
      automountServiceAccountToken: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          # Redis's own eviction would let one tenant push out another's entries, and a copy on disk would outlive an erase.
          args: [redis-server, /etc/redis/redis.conf, --maxmemory, {{ .Values.redis.maxMemory }}, --maxmemory-policy, noeviction, --save, "", --appendonly, "no"]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          resources: {{ toJson .Values.redis.resources }}
          securityContext:
            {{- include "kvfence.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: password, mountPath: /etc/redis, readOnly: true}
      volumes:
        - name: password
          secret:
            secretName: {{ quote .Values.secrets.redisConf.name }}
            items: [{key: {{ quote .Values.secrets.redisConf.key }}, path: redis.conf}]
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvfence.metadata" (list . "kvfence-redis") | nindent 2 }}
spec:
  selector: {app: kvfence-redis}
  ports:
    - {name: redis, port: 6379}
{{- end }}
