"""Tries the sanitizer on a file."""
