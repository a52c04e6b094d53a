"""A reverse proxy that lets tenants share LLM inference servers without sharing a cache."""
