"""Authentication of callers, and the keys that isolate each tenant's cached data."""
