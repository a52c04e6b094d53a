"""The `kvfence` command."""
