# It is headless, so that the gateway finds each pod, and checks each on its own.
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  clusterIP: None
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000}
---
# Whoever reaches the engine directly chooses their own salt.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvfence-backends
spec:
  podSelector:
    matchLabels: {app: vllm}
  policyTypes: [Ingress]
  ingress:
    # The ranks of one engine talk to each other on ports of their own choosing.
    - from:
        - podSelector:
            matchLabels: {app: vllm}
    # vLLM serves its metrics on its API's port, so only Prometheus itself is let in, and not its whole namespace.
    - ports: [{port: 8000}]
      from:
        - podSelector:
            matchLabels: {app: kvfence}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvfence-redis
spec:
  podSelector:
    matchLabels: {app: kvfence-redis}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels: {app: kvfence}
---
# The admin port's metrics name tenants, so only the monitoring namespace reaches it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvfence
spec:
  podSelector:
    matchLabels: {app: kvfence}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080}]
    - ports: [{port: 8081}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
