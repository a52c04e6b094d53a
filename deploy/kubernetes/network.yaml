# Whoever reaches the engine directly chooses their own salt.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvfence-backends
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [vllm, kvfence-redis]}
  policyTypes: [Ingress]
  ingress:
    - from:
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
