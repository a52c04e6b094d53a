"""The YAML policy: validated, reloaded and edited."""

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
"""The embedder's. It stands here so that `--help` can show it without loading the models."""
