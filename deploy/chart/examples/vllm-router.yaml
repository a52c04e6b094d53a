# kvfence, vllm-router and two vLLMs. Build the router's image from deploy/vllm-router.Dockerfile.
vllm: {enabled: true, replicas: 2}

router:
  url: http://vllm-router:8000
  kind: vllm-router
  selector: {app: vllm-router}
  port: 8000
  metricsPort: 29000

extraObjects:
  routerDeployment: |
    apiVersion: apps/v1
    kind: Deployment
    metadata: {name: vllm-router}
    spec:
      replicas: 2
      selector:
        matchLabels: {app: vllm-router}
      template:
        metadata:
          labels: {app: vllm-router}
        spec:
          serviceAccountName: vllm-router
          enableServiceLinks: false
          imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
          terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.graceSeconds 30 }}
          securityContext:
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: router
              image: {{ include "kvfence.image" (list . (dict "repository" "vllm-router" "tag" "0.1.17")) }}
              args:
                - --host=0.0.0.0
                - --port=8000
                - --prometheus-host=0.0.0.0
                # It follows the gateway's X-Session-ID. The default policy ignores that.
                - --policy=consistent_hash
                # Below its five tries, so that a request for a pod that has died moves on to another.
                - --cb-failure-threshold=3
                - --service-discovery
                - --selector=app=vllm
                - --service-discovery-port=8000
                - --service-discovery-namespace={{ .Release.Namespace }}
              ports: [{name: http, containerPort: 8000}]
              readinessProbe:
                tcpSocket: {port: http}
              lifecycle:
                preStop:
                  exec:
                    command: [sleep, "{{ int .Values.drain.delaySeconds }}"]
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
  routerService:
    apiVersion: v1
    kind: Service
    metadata: {name: vllm-router}
    spec:
      selector: {app: vllm-router}
      ports: [{name: http, port: 8000}]
  routerServiceAccount:
    apiVersion: v1
    kind: ServiceAccount
    metadata: {name: vllm-router}
  routerRole:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: vllm-router}
    rules: [{apiGroups: [""], resources: [pods], verbs: [get, list, watch]}]
  routerRoleBinding:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: vllm-router}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vllm-router}
    subjects: [{kind: ServiceAccount, name: vllm-router, namespace: "{{ .Release.Namespace }}"}]
