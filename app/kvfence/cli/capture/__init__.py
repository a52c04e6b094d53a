"""`kvfence prefix capture`, which records the opening of a request."""
