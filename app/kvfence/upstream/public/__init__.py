"""Public prefixes: requests that the operator publishes, whose KV blocks every tenant may read."""
