"""Whether two questions mean the same. Only `local` needs the `semantic` extra."""

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
DEFAULT_THRESHOLD = 0.8
"""The cosine similarity from which a stored question is put to the second stage."""
