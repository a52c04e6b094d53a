"""Measures the semantic cache on labelled pairs of questions."""
