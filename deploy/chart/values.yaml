# docs/deployment.md has the steps. The objects have fixed names, so a namespace holds one release.

image:
  # Required: where you pushed the images, such as registry.example.com/ml.
  registry: ""
  repository: kvfence
  # The chart's appVersion, if empty. It may end in @sha256:DIGEST.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 2
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Of resources.requests.cpu. One process uses at most one core.
  cpuPercent: 70
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# `policy` is the policy itself, as a map, or as text from `--set-file policy=policy.yaml`. A map with no `upstreams`
# gets one: the `router`, or else a replica for each pod of `engines`. The pods reload an edit, and do not restart.
# policy:
#   plans:
#     free: {limit_policy: {requests_per_minute: 60}}

# More files for the policy's folder, by name: other parts of the policy, public prefixes' requests, a jwks_file.
policyFiles: {}
# A ConfigMap of your own, in place of both.
policyConfigMap: ""

# The chart makes no Secret. These keys are the files of deploy/make-secrets, and each may be in another Secret.
secrets:
  secret: {name: kvfence, key: kvfence}
  adminKey: {name: kvfence, key: admin}
  databaseUrl: {name: kvfence, key: database-url}
  redisUrl: {name: kvfence, key: redis-url}
  # Read only by the chart's own Redis.
  redisConf: {name: kvfence, key: redis.conf}
  # These two need not exist.
  previousSecret: {name: kvfence, key: previous}
  oidcClientSecret: {name: kvfence, key: oidc-client-secret}
# A Secret of type kubernetes.io/tls. It turns on TLS for both ports.
tlsSecret: ""

# Other settings, such as KVFENCE_OIDC_ISSUER or KVFENCE_TRUSTED_PROXIES.
env: {}
# For the variables that the policy names, such as an api_key_env: [{secretRef: {name: upstream-keys}}].
envFrom: []

drain:
  # A stopping pod serves as usual for this long, while load balancers learn that it has left.
  delaySeconds: 10
  # Then its requests have this long. It exits as soon as the last one ends.
  graceSeconds: 600

audit:
  # volume: a StatefulSet, with a claim for each pod. No rollout, scale-down or uninstall deletes one.
  # claim:  a Deployment, with a file for each pod in one ReadWriteMany claim of yours.
  # stdout: a Deployment. The log is lost with the pod, unless your collector keeps it line for line.
  to: volume
  # For `volume`. A request takes about 700 bytes. Kubernetes lets neither change after the install.
  size: 20Gi
  storageClass: ""
  # For `claim`.
  claim: ""

service:
  type: ClusterIP
  port: 8080
  annotations: {}

resources:
  requests: {cpu: "1", memory: 512Mi}
  limits: {memory: 2Gi}
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
extraVolumes: []
extraVolumeMounts: []

redis:
  # Turn it off for a Redis of your own, and put that one's URL in secrets.redisUrl.
  enabled: true
  image: redis:8-alpine
  maxMemory: 2gb
  resources:
    requests: {cpu: 250m, memory: 3Gi}
    limits: {memory: 3Gi}

# The engines' pods, be they yours or those of `vllm`. They get a NetworkPolicy and two headless Services: `engine`
# has the ready pods, and `engine-pods`, for an upstream's `pods`, has them all.
engines:
  # Turn it off if every upstream is outside the cluster.
  enabled: true
  # The release's, if empty. A router must be in the same one.
  namespace: ""
  # Their labels; {app: vllm}, if empty.
  selector: {}
  port: 8000

# A router between the gateway and the engines. With its pods' labels, it may reach the engines, and only the gateway
# may reach it. See examples/.
router:
  # Where the gateway calls it. A policy with upstreams of its own must have one with this URL.
  url: ""
  # llm-d, vllm-router, smg or aibrix.
  kind: ""
  selector: {}
  # The pods' ports, which may differ from the Service's.
  port: 8000
  metricsPort: 9090

# vLLM with the plugin.
vllm:
  enabled: false
  # An empty tag follows the chart's appVersion, so each new version replaces the pods.
  image: {repository: kvfence-vllm, tag: ""}
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  args: []
  replicas: 1
  # For HF_TOKEN, say.
  envFrom: []
  # A claim for the downloaded models. Without one, each new pod downloads its model again.
  modelsClaim: ""
  # One nvidia.com/gpu is added, unless these have claims or name any device, such as amd.com/gpu or rdma/ib.
  resources: {}
  nodeSelector: {}
  tolerations: []

networkPolicy:
  enabled: true
  # Who may reach port 8080, as a NetworkPolicy's peers; anyone, if empty.
  clients: []
  # Who may reach the admin port, whose metrics name tenants, and a router's metrics; nobody, if empty.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Who else may reach the engines. vLLM has its metrics on its API's port, so these can choose their own salt.
  engineScrapers: []
  # If empty, the gateway may call anything. Otherwise it may call DNS, the engines, the router, the chart's Redis, and
  # what these egress rules allow. List PostgreSQL, and any outside Redis, proxy, sign-on provider, issuer and webhook.
  egress: []

# These two need the Prometheus operator, and usually the labels by which your Prometheus selects them.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # A viewer's key, as {name: SECRET, key: KEY}. /metrics needs one while any operator is confined.
  bearerKey: {}
  # With tlsSecret: the operator's tlsConfig, such as {serverName: llm.example.com}.
  tlsConfig: {}
prometheusRule:
  enabled: false
  labels: {}

# More objects for the release, such as an Ingress, each under a name of your choice. Each is rendered as a template.
# Write one as text if a template gives it a number or a list.
extraObjects: {}
