"""Calls to inference engines, each fenced to its tenant."""
