"""Calls to inference engines, and the isolation of tenants in those engines' caches."""
