"""Finds and neutralises control tokens and injection phrases in text. No I/O."""
