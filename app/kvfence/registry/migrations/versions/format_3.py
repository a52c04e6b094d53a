"""Format 3: keys have rights, the ledger has people and costs, and receipts and the console's notes are kept."""

import time

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Text, inspect, text

revision = "3"
down_revision = "2"

_COST = ("cost_micros", "cost_picos")
_ROW_KEY = ["day", "tenant", "incarnation", "model", "key_id", "user", "alias_of"]


def upgrade() -> None:
    for name in ("models", "limit_policy", "user", "role"):
        op.add_column("kvfence_keys", Column(name, Text))
    for name in _COST:
        op.add_column("kvfence_months", Column(name, BigInteger, nullable=False, server_default="0"))
    for name in ("user", "alias_of", "key_name"):
        op.add_column("kvfence_usage", Column(name, Text, nullable=False, server_default=""))
    for name in ("priced", *_COST):
        op.add_column("kvfence_usage", Column(name, BigInteger, nullable=False, server_default="0"))
    _name_keys()
    _add_months_of_keys()
    _widen_row_key()
    op.create_index("ix_kvfence_usage_user", "kvfence_usage", ["user", "tenant"])
    _add_tables()


def _add_tables() -> None:
    op.create_table(
        "kvfence_receipts",
        Column("revision", BigInteger, primary_key=True, autoincrement=False),
        *(Column(name, Text, nullable=False) for name in ("tenant", "incarnation", "receipt")),
        Column("by_operator", Boolean, nullable=False),
    )
    op.create_index("ix_kvfence_receipts_tenant", "kvfence_receipts", ["tenant", "revision"])
    op.create_table(
        "kvfence_notices",
        Column("name", Text, primary_key=True),
        Column("value", Text, nullable=False),
        Column("expires", Double, nullable=False, index=True),
    )


def _name_keys() -> None:
    """Revoked keys are still in their table. The files' keys, and a removed tenant's, are not."""
    # Joined on the tenant's own column, SQLite would read all of a tenant's rows for each of its keys.
    named = (
        "SELECT substr(digest, 8, 12) || incarnation || ' ' || tenant AS id, max(name) AS name FROM kvfence_keys "
        "WHERE name IS NOT NULL GROUP BY 1"
    )
    op.execute(
        f"UPDATE kvfence_usage SET key_name = k.name FROM ({named}) AS k "
        "WHERE k.id = key_id || incarnation || ' ' || tenant"
    )


def _add_months_of_keys() -> None:
    """A budget that a key gets now must count its whole month. A token's id has a colon, and a token has no budget."""
    subject = "tenant || CASE incarnation WHEN '' THEN '' ELSE :newline || incarnation END || :tab || key_id"
    number = "(SELECT coalesce(max(revision), 0) FROM kvfence_months) + row_number() OVER ()"
    statement = text(
        "INSERT INTO kvfence_months (subject, month, tokens, revision) "
        f"SELECT {subject}, :month, sum(prompt_tokens + completion_tokens), {number} FROM kvfence_usage "
        "WHERE substr(day, 1, 7) = :month AND key_id <> '' AND key_id NOT LIKE :token "
        "GROUP BY tenant, incarnation, key_id"
    )
    month = time.strftime("%Y-%m", time.gmtime())
    op.get_bind().execute(statement, {"newline": "\n", "tab": "\t", "token": "%:%", "month": month})


def _widen_row_key() -> None:
    """SQLite cannot change a primary key, so Alembic copies the table there."""
    name = "kvfence_usage_pkey"
    old_name = inspect(op.get_bind()).get_pk_constraint("kvfence_usage")["name"]
    with op.batch_alter_table("kvfence_usage", naming_convention={"pk": name}) as usage:
        usage.drop_constraint(old_name or name, type_="primary")
        usage.create_primary_key(name, _ROW_KEY)
