"""Descriptions of the APIs that the gateway carries. No I/O."""
