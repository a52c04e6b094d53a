"""The checks of `kvfence check`."""
