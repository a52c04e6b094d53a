"""Answers a reworded question from the cache. Only `finder` may be imported without the `semantic` extra."""
