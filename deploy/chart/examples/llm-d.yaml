# kvfence in front of llm-d's router in standalone mode, with the names of its guide `optimized-baseline`.
# Give its model servers an image with the plugin, as deploy/vllm.Dockerfile does.
engines:
  namespace: llm-d-optimized-baseline
  selector: {llm-d.ai/guide: optimized-baseline}

router:
  url: http://optimized-baseline-epp.llm-d-optimized-baseline
  kind: llm-d
  # With `inferencePool.create: false`, the label is llm-d-router-standalone.
  selector: {llm-d-router-gateway: optimized-baseline-epp}
  # The Service's port 80 leads to Envoy, beside the endpoint picker.
  port: 8081
  metricsPort: 9090
