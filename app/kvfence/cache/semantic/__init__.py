"""Answers a reworded question from the cache. Only `finder` and `models` import without the `semantic` extra."""
