# vLLM with kvfence's plugin, on one NVIDIA GPU. To use pods of your own, take this file out of kustomization.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  # A second pod would wait for the first one's GPU.
  strategy: {type: Recreate}
  # The first start pulls a large image, and downloads the model.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      automountServiceAccountToken: false
      # Any Service named vllm would otherwise set VLLM_PORT to a URL, and vLLM would not start.
      enableServiceLinks: false
      containers:
        - name: vllm
          image: kvfence-vllm
          args: [HuggingFaceTB/SmolLM2-135M-Instruct, --enable-prefix-caching, --enable-prompt-tokens-details]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /root/.cache/huggingface}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
        # Make this a PersistentVolumeClaim, and a new pod need not download the model again.
        - {name: models, emptyDir: {}}
