"""The SQL database: tenants, keys, erases and usage. It is imported only when KVFENCE_DATABASE_URL is set."""
