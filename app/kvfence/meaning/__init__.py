"""Whether two questions mean the same. Only `loading` is sure to import without the `semantic` extra."""

DEFAULT_THRESHOLD = 0.7
"""The cosine similarity from which a stored question is put to the second stage."""
