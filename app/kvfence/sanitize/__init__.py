"""Text rules. No I/O."""
