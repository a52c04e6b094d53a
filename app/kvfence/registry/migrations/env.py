"""Alembic runs this, inside the transaction that `Database.migrate` holds."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="kvfence_version")
context.run_migrations()
