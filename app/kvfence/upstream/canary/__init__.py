"""Finds out what an engine shares between callers, by sending random requests as made-up tenants."""
