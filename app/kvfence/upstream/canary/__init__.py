"""Finds out what an engine shares between callers, by sending random requests as made-up tenants.

An engine ignores fields that it does not know, so a salt can fail with no error. An owner repeats a prompt until it is
reused, which shows that a leak could be seen. Strangers then send the same prompt under other salts.
"""
