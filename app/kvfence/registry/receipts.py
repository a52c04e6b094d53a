"""The receipts of past erases."""

from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from sqlalchemy import delete, select

from kvfence.auth.registration import split_subject
from kvfence.registry.database import Database, WriteLock, next_revision
from kvfence.registry.schema import RECEIPTS
from kvfence.registry.usage import has_only

MAX_RECEIPTS = 1000
"""For each tenant. Its own erases have as many again, so that they cannot push out the operator's."""


def keep_receipt(database: Database, subject: str, by_operator: bool, receipt: Mapping[str, Any]) -> None:
    tenant, incarnation = split_subject(subject)
    kind = {"tenant": tenant, "incarnation": incarnation, "by_operator": by_operator}
    with database.writing(WriteLock.ERASURES) as connection:
        row = {"revision": next_revision(connection, RECEIPTS), "receipt": orjson.dumps(receipt).decode()}
        connection.execute(RECEIPTS.insert().values(**kind, **row))
        alike = [RECEIPTS.c[name] == value for name, value in kind.items()]
        newest_first = select(RECEIPTS.c.revision).where(*alike).order_by(RECEIPTS.c.revision.desc())
        if surplus := connection.scalar(newest_first.offset(MAX_RECEIPTS).limit(1)):
            connection.execute(delete(RECEIPTS).where(*alike, RECEIPTS.c.revision <= surplus))


def receipts(
    database: Database, only: Mapping[str, Sequence[str]], before: int | None, limit: int
) -> list[dict[str, Any]]:
    """The newest comes first. `only` is as for the ledger."""
    with database.reading() as connection:
        query = select(RECEIPTS).where(*has_only(connection, only, RECEIPTS))
        if before is not None:
            query = query.where(RECEIPTS.c.revision < before)
        rows = connection.execute(query.order_by(RECEIPTS.c.revision.desc()).limit(limit))
        return [{"id": str(row.revision), "incarnation": row.incarnation, **orjson.loads(row.receipt)} for row in rows]
