apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvfence
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: kvfence}
  template:
    metadata:
      labels: {app: kvfence}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8081"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The preStop sleep, then KVFENCE_GRACE_SECONDS, then time to save the ledger and the audit log.
      terminationGracePeriodSeconds: 50
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: kvfence}
      containers:
        - name: kvfence
          image: kvfence
          env:
            - {name: KVFENCE_ADMIN_LISTEN, value: "0.0.0.0:8081"}
            - {name: KVFENCE_REDIS_URL_FILE, value: /run/secrets/kvfence/redis-url}
            - {name: KVFENCE_DATABASE_URL_FILE, value: /run/secrets/kvfence/database-url}
            - {name: KVFENCE_SECRET_FILE, value: /run/secrets/kvfence/kvfence}
            - {name: KVFENCE_ADMIN_KEY_FILE, value: /run/secrets/kvfence/admin}
            - {name: KVFENCE_GRACE_SECONDS, value: "25"}
            - name: KVFENCE_PREVIOUS_SECRET
              valueFrom:
                secretKeyRef: {name: kvfence, key: previous, optional: true}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
          # An httpGet probe has a fixed scheme, and would fail once TLS is turned on.
          startupProbe:
            exec:
              command: [python, -m, kvfence.healthcheck, /healthz]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            exec:
              command: [python, -m, kvfence.healthcheck, /healthz]
            timeoutSeconds: 5
          readinessProbe:
            exec:
              command: [python, -m, kvfence.healthcheck, /readyz]
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # After SIGTERM new requests are refused at once, so the pod must leave the Service first.
            preStop:
              exec:
                command: [sleep, "10"]
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: policy, mountPath: /etc/kvfence, readOnly: true}
            - {name: secrets, mountPath: /run/secrets/kvfence, readOnly: true}
            - {name: tls, mountPath: /run/secrets/tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: policy, configMap: {name: kvfence-policy}}
        - {name: secrets, secret: {secretName: kvfence}}
        - {name: tls, secret: {secretName: kvfence-tls, optional: true}}
        - {name: tmp, emptyDir: {sizeLimit: 2Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: kvfence
spec:
  selector: {app: kvfence}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvfence
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: kvfence}
