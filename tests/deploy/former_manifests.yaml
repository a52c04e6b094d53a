# What the manifests that came before the chart put into a cluster.
apiVersion: v1
data:
  policy.yaml: |
    upstreams:
      main:
        url: http://engine:8000
        expand_addresses: true

    plans:
      free:
        limit_policy: {requests_per_minute: 60, tokens_per_month: 100000}
kind: ConfigMap
metadata:
  name: kvfence-policy
  namespace: kvfence
---
apiVersion: v1
kind: Service
metadata:
  name: engine
  namespace: kvfence
spec:
  clusterIP: None
  ports:
  - name: http
    port: 8000
  selector:
    app: vllm
---
apiVersion: v1
kind: Service
metadata:
  name: kvfence
  namespace: kvfence
spec:
  ports:
  - name: http
    port: 8080
    targetPort: http
  selector:
    app: kvfence
---
apiVersion: v1
kind: Service
metadata:
  name: kvfence-redis
  namespace: kvfence
spec:
  ports:
  - name: redis
    port: 6379
  selector:
    app: kvfence-redis
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvfence
  namespace: kvfence
spec:
  replicas: 2
  selector:
    matchLabels:
      app: kvfence
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      annotations:
        prometheus.io/port: "8081"
        prometheus.io/scrape: "true"
      labels:
        app: kvfence
    spec:
      automountServiceAccountToken: false
      containers:
      - env:
        - name: KVFENCE_ADMIN_LISTEN
          value: 0.0.0.0:8081
        - name: KVFENCE_REDIS_URL_FILE
          value: /run/secrets/kvfence/redis-url
        - name: KVFENCE_DATABASE_URL_FILE
          value: /run/secrets/kvfence/database-url
        - name: KVFENCE_SECRET_FILE
          value: /run/secrets/kvfence/kvfence
        - name: KVFENCE_ADMIN_KEY_FILE
          value: /run/secrets/kvfence/admin
        - name: KVFENCE_GRACE_SECONDS
          value: "25"
        - name: KVFENCE_PREVIOUS_SECRET
          valueFrom:
            secretKeyRef:
              key: previous
              name: kvfence
              optional: true
        image: registry.example.com/kvfence:0.2.0
        lifecycle:
          preStop:
            exec:
              command:
              - sleep
              - "10"
        livenessProbe:
          exec:
            command:
            - python
            - -m
            - kvfence.healthcheck
            - /healthz
          timeoutSeconds: 5
        name: kvfence
        ports:
        - containerPort: 8080
          name: http
        - containerPort: 8081
          name: admin
        readinessProbe:
          exec:
            command:
            - python
            - -m
            - kvfence.healthcheck
            - /readyz
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          limits:
            memory: 2Gi
          requests:
            cpu: 500m
            memory: 512Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        startupProbe:
          exec:
            command:
            - python
            - -m
            - kvfence.healthcheck
            - /healthz
          failureThreshold: 150
          periodSeconds: 2
          timeoutSeconds: 5
        volumeMounts:
        - mountPath: /etc/kvfence
          name: policy
          readOnly: true
        - mountPath: /run/secrets/kvfence
          name: secrets
          readOnly: true
        - mountPath: /run/secrets/tls
          name: tls
          readOnly: true
        - mountPath: /tmp
          name: tmp
      enableServiceLinks: false
      securityContext:
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      terminationGracePeriodSeconds: 50
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app: kvfence
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      volumes:
      - configMap:
          name: kvfence-policy
        name: policy
      - name: secrets
        secret:
          secretName: kvfence
      - name: tls
        secret:
          optional: true
          secretName: kvfence-tls
      - emptyDir:
          sizeLimit: 2Gi
        name: tmp
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvfence-redis
  namespace: kvfence
spec:
  selector:
    matchLabels:
      app: kvfence-redis
  strategy:
    type: Recreate
  template:
    metadata:
      labels:
        app: kvfence-redis
    spec:
      automountServiceAccountToken: false
      containers:
      - args:
        - redis-server
        - /etc/redis/redis.conf
        - --maxmemory
        - 2gb
        - --maxmemory-policy
        - noeviction
        - --save
        - ""
        - --appendonly
        - "no"
        image: redis:8-alpine
        name: redis
        ports:
        - containerPort: 6379
          name: redis
        readinessProbe:
          tcpSocket:
            port: redis
        resources:
          limits:
            memory: 3Gi
          requests:
            cpu: 250m
            memory: 3Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - mountPath: /etc/redis
          name: password
          readOnly: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile:
          type: RuntimeDefault
      volumes:
      - name: password
        secret:
          items:
          - key: redis.conf
            path: redis.conf
          secretName: kvfence
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
  namespace: kvfence
spec:
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      app: vllm
  strategy:
    type: Recreate
  template:
    metadata:
      labels:
        app: vllm
    spec:
      automountServiceAccountToken: false
      containers:
      - args:
        - HuggingFaceTB/SmolLM2-135M-Instruct
        - --enable-prefix-caching
        - --enable-prompt-tokens-details
        image: registry.example.com/kvfence-vllm:0.2.0
        name: vllm
        ports:
        - containerPort: 8000
          name: http
        readinessProbe:
          httpGet:
            path: /health
            port: http
        resources:
          limits:
            nvidia.com/gpu: 1
        volumeMounts:
        - mountPath: /dev/shm
          name: shm
        - mountPath: /root/.cache/huggingface
          name: models
      enableServiceLinks: false
      volumes:
      - emptyDir:
          medium: Memory
          sizeLimit: 2Gi
        name: shm
      - emptyDir: {}
        name: models
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvfence
  namespace: kvfence
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: kvfence
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvfence
  namespace: kvfence
spec:
  ingress:
  - ports:
    - port: 8080
  - from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
    ports:
    - port: 8081
  podSelector:
    matchLabels:
      app: kvfence
  policyTypes:
  - Ingress
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvfence-backends
  namespace: kvfence
spec:
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app: vllm
  - from:
    - podSelector:
        matchLabels:
          app: kvfence
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
      podSelector:
        matchLabels:
          app.kubernetes.io/name: prometheus
    ports:
    - port: 8000
  podSelector:
    matchLabels:
      app: vllm
  policyTypes:
  - Ingress
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvfence-redis
  namespace: kvfence
spec:
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app: kvfence
    ports:
    - port: 6379
  podSelector:
    matchLabels:
      app: kvfence-redis
  policyTypes:
  - Ingress
