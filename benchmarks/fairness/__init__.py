"""What one client can do to the other tenants of a gateway that has its default settings."""
