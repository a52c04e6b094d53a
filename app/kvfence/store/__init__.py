"""Storage for encrypted cache entries and rate limits, in memory or in Redis."""
