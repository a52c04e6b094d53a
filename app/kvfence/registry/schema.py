"""The tables as they are now. `migrations/` brings an older database to this shape."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    MetaData,
    PrimaryKeyConstraint,
    String,
    Table,
    Text,
    false,
)

FORMAT = "3"
"""The revision of the last migration."""
METADATA = MetaData()
AMOUNTS = ("requests", "hits", "prompt_tokens", "cached_tokens", "completion_tokens", "saved_tokens")
COST = ("cost_micros", "cost_picos")
"""A cost is its whole millionths, plus the rest in units of 10^-12. One 64-bit column would overflow at 9 million."""
PICOS_PER_MICRO = 10**6
SUMMED = (*AMOUNTS, "priced", *COST)
KEY_SEPARATOR = "\t"
"""A key's month has its tenant's subject, this, and the key's id. No name holds a tab."""

# Alembic's own table, as Alembic makes it.
VERSION = Table(
    "kvfence_version",
    METADATA,
    Column("version_num", String(32), nullable=False),
    PrimaryKeyConstraint("version_num", name="kvfence_version_pkc"),
)
TENANTS = Table(
    "kvfence_tenants",
    METADATA,
    Column("name", Text, primary_key=True),
    Column("incarnation", Text, nullable=False),
    Column("plan", Text),
    Column("settings", Text, nullable=False),
    # A removed tenant keeps its row until the name is taken again, so that the next holder is known to be another.
    Column("removed", Boolean, nullable=False),
    *(
        Column(name, Boolean, nullable=False, server_default=false())
        for name in ("in_files", "is_successor", "is_missed")
    ),
    *(Column(name, Text, nullable=False, server_default="") for name in ("key_ids", "former_key_ids")),
    *(Column(name, Double, nullable=False, server_default="0") for name in ("began_at", "switched_at")),
)
KEYS = Table(
    "kvfence_keys",
    METADATA,
    Column("digest", Text, primary_key=True),
    Column("tenant", Text, nullable=False, index=True),
    Column("incarnation", Text, nullable=False),
    Column("name", Text),
    Column("expires", Double),
    Column("revoked", Boolean, nullable=False),
    # With an Idempotency-Key: its digest, and a random value from which, with it and the secret, the key was made.
    Column("request", Text),
    Column("nonce", Text),
    # The key's own rights, of which the first two are JSON. NULL is the default, so an older key has all its tenant's.
    *(Column(name, Text) for name in ("models", "limit_policy", "user", "role")),
)
CHANGES = Table(
    "kvfence_changes",
    METADATA,
    Column("revision", BigInteger, primary_key=True, autoincrement=False),
    Column("tenant", Text, nullable=False),
)
ERASURES = Table(
    "kvfence_erasures",
    METADATA,
    Column("subject", Text, primary_key=True),
    Column("target", Text, primary_key=True),
    Column("erased_at", BigInteger, nullable=False),
    Column("revision", BigInteger, nullable=False, index=True),
)
USAGE = Table(
    "kvfence_usage",
    METADATA,
    *(Column(name, Text, nullable=False) for name in ("day", "tenant", "incarnation", "model", "key_id")),
    *(Column(name, BigInteger, nullable=False) for name in AMOUNTS),
    # `alias_of` is the engine's name for the model, if that is another.
    *(Column(name, Text, nullable=False, server_default="") for name in ("user", "alias_of", "key_name")),
    # `priced` counts the requests that went to the engine and had a price.
    *(Column(name, BigInteger, nullable=False, server_default="0") for name in ("priced", *COST)),
    PrimaryKeyConstraint(
        "day", "tenant", "incarnation", "model", "key_id", "user", "alias_of", name="kvfence_usage_pkey"
    ),
    Index("ix_kvfence_usage_tenant", "tenant", "day"),
    Index("ix_kvfence_usage_user", "user", "tenant"),
)
MONTHS = Table(
    "kvfence_months",
    METADATA,
    Column("subject", Text, primary_key=True),
    Column("month", Text, primary_key=True),
    Column("tokens", BigInteger, nullable=False),
    Column("revision", BigInteger, nullable=False, index=True),
    *(Column(name, BigInteger, nullable=False, server_default="0") for name in COST),
)
RECEIPTS = Table(
    "kvfence_receipts",
    METADATA,
    Column("revision", BigInteger, primary_key=True, autoincrement=False),
    *(Column(name, Text, nullable=False) for name in ("tenant", "incarnation", "receipt")),
    Column("by_operator", Boolean, nullable=False),
    Index("ix_kvfence_receipts_tenant", "tenant", "revision"),
)
NOTICES = Table(
    "kvfence_notices",
    METADATA,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
    Column("expires", Double, nullable=False, index=True),
)
FLUSHES = Table(
    "kvfence_flushes",
    METADATA,
    Column("writer", Text, primary_key=True),
    Column("number", BigInteger, nullable=False),
)
