# The router of chart/examples/vllm-router.yaml.
FROM python:3.13-slim
RUN pip install --no-cache-dir vllm-router==0.1.17
USER 10001:10001
ENTRYPOINT ["vllm-router"]
