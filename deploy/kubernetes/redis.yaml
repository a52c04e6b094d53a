apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvfence-redis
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
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:8-alpine
          # Redis's own eviction would let one tenant push out another's entries, and a copy on disk would outlive an erase.
          args: [redis-server, /etc/redis/redis.conf, --maxmemory, 2gb, --maxmemory-policy, noeviction, --save, "", --appendonly, "no"]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: 250m, memory: 3Gi}
            limits: {memory: 3Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: password, mountPath: /etc/redis, readOnly: true}
      volumes:
        - name: password
          secret:
            secretName: kvfence
            items: [{key: redis.conf, path: redis.conf}]
---
apiVersion: v1
kind: Service
metadata:
  name: kvfence-redis
spec:
  selector: {app: kvfence-redis}
  ports:
    - {name: redis, port: 6379}
