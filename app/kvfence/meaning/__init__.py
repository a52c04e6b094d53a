"""Whether two questions mean the same. Only `local` needs the `semantic` extra."""

DEFAULT_THRESHOLD = 0.8
"""The cosine similarity from which a stored question is put to the second stage."""
