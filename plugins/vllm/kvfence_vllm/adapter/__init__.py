"""All that touches vLLM's internals. It makes no decision of its own."""
