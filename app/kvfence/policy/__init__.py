"""The YAML policy: validated, reloaded and edited."""

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
DEFAULT_ENTAILMENT_MODEL = "cross-encoder/nli-deberta-v3-xsmall"
"""The semantic cache's default models, defined here so that `--help` need not import the policy's classes."""
