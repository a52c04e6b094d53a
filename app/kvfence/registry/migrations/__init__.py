"""Alembic's environment, and one module for each format of the database."""
