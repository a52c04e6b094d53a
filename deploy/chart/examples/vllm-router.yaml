# kvfence, vllm-router and two vLLMs. Build the router's image from deploy/vllm-router.Dockerfile.
vllm: {enabled: true, replicas: 2}

router:
  selector: {app: vllm-router}
  port: 8000
  metricsPort: 29000

policy:
  upstreams:
    main:
      url: http://vllm-router:8000
      pods: http://engine-pods:8000
      router: vllm-router

extraObjects:
  - apiVersion: apps/v1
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
          terminationGracePeriodSeconds: 640
          securityContext:
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: router
              image: "{{ .Values.image.registry }}/vllm-router:0.1.17"
              args:
                - --host=0.0.0.0
                - --port=8000
                - --prometheus-host=0.0.0.0
                # It follows the gateway's X-Session-ID. The default policy would route by all tenants' text.
                - --policy=consistent_hash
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
                    command: [sleep, "10"]
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
  - apiVersion: v1
    kind: Service
    metadata: {name: vllm-router}
    spec:
      selector: {app: vllm-router}
      ports: [{name: http, port: 8000}]
  - apiVersion: v1
    kind: ServiceAccount
    metadata: {name: vllm-router}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: vllm-router}
    rules: [{apiGroups: [""], resources: [pods], verbs: [get, list, watch]}]
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: vllm-router}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vllm-router}
    subjects: [{kind: ServiceAccount, name: vllm-router, namespace: "{{ .Release.Namespace }}"}]
