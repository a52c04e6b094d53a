"""Decides whether two questions mean the same. The modules that run models need the `semantic` extra."""

DEFAULT_THRESHOLD = 0.7
"""The cosine similarity at or above which a stored question goes to the second stage (judge.py)."""
