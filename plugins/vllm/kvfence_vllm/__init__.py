"""A vLLM plugin that shares the KV cache out between the tenants of a kvfence gateway."""
