"""The gateway's side of the vLLM plugin."""
