"""A simulated engine, and a gateway in front of it to try things on."""
