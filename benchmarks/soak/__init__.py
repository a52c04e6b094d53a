"""Mixed traffic through two gateways while Redis and the upstream fail, with every answer checked."""
