"""Mixed traffic through two gateways while Redis and the upstream fail and one tenant is hostile."""
