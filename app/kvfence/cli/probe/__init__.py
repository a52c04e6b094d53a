"""Tests an endpoint for shared caches from outside, knowing nothing of what stands behind it."""
