"""Where sealed entries live: one contract, in memory or in Redis."""
