"""Logs and the audit record."""
