upstreams:
  main:
    url: http://vllm:8000

tenants:
  tenant_a:
    keys: []
