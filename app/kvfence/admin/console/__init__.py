"""The console: pages over the same classes as the admin API. They have no script, and load only their stylesheet."""
