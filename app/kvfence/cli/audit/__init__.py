"""`kvfence audit`: checks audit logs, and writes a report from them. It needs no gateway."""
