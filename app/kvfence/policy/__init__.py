"""The YAML policy: validated, reloaded and edited."""

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
DEFAULT_ENTAILMENT_MODEL = "cross-encoder/nli-deberta-v3-xsmall"
"""The semantic cache's. They stand here so that `--help` can show them without loading the policy's classes."""
