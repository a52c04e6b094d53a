"""Who is calling, and the keys that fence them off."""
