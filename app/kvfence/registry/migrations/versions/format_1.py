"""Format 1: tenants, keys, erases and usage."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    _create_tenants()
    _create_erasures()
    _create_usage()


def _create_tenants() -> None:
    op.create_table(
        "kvfence_tenants",
        Column("name", Text, primary_key=True),
        Column("incarnation", Text, nullable=False),
        Column("plan", Text),
        Column("settings", Text, nullable=False),
        Column("removed", Boolean, nullable=False),
    )
    op.create_table(
        "kvfence_keys",
        Column("digest", Text, primary_key=True),
        Column("tenant", Text, nullable=False, index=True),
        Column("incarnation", Text, nullable=False),
        Column("name", Text),
        Column("expires", Double),
        Column("revoked", Boolean, nullable=False),
        Column("request", Text),
        Column("nonce", Text),
    )
    revisions = Column("revision", BigInteger, primary_key=True, autoincrement=False)
    op.create_table("kvfence_changes", revisions, Column("tenant", Text, nullable=False))


def _create_erasures() -> None:
    op.create_table(
        "kvfence_erasures",
        *(Column(name, Text, primary_key=True) for name in ("subject", "target")),
        Column("erased_at", BigInteger, nullable=False),
        Column("revision", BigInteger, nullable=False, index=True),
    )


def _create_usage() -> None:
    amounts = ("requests", "hits", "prompt_tokens", "cached_tokens", "completion_tokens", "saved_tokens")
    op.create_table(
        "kvfence_usage",
        *(Column(name, Text, primary_key=True) for name in ("day", "tenant", "incarnation", "model", "key_id")),
        *(Column(name, BigInteger, nullable=False) for name in amounts),
    )
    op.create_index("ix_kvfence_usage_tenant", "kvfence_usage", ["tenant", "day"])
    op.create_table(
        "kvfence_months",
        *(Column(name, Text, primary_key=True) for name in ("subject", "month")),
        Column("tokens", BigInteger, nullable=False),
        Column("revision", BigInteger, nullable=False, index=True),
    )
    writers = Column("writer", Text, primary_key=True)
    op.create_table("kvfence_flushes", writers, Column("number", BigInteger, nullable=False))
