# vLLM with kvfence's plugin. Build it with: docker build -f deploy/vllm.Dockerfile plugins/vllm
FROM vllm/vllm-openai:v0.36.0
COPY . /tmp/kvfence-vllm
RUN python3 -m pip install --no-cache-dir --no-deps /tmp/kvfence-vllm && rm -r /tmp/kvfence-vllm
