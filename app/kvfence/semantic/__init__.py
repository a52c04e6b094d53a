"""The semantic cache. Only cache.py, loading.py and models.py import without the `semantic` extra."""
