"""Short-lived values that every gateway sees, as the store's notices are. They outlast a restart and a lost Redis."""

import time

from sqlalchemy import delete, select

from kvfence.registry.database import Database, WriteLock, upsert
from kvfence.registry.schema import NOTICES


def notice(database: Database, name: str, value: bytes, seconds: float, replace: bool) -> bytes | None:
    now = time.time()
    with database.writing(WriteLock.NOTICES) if value else database.reading() as connection:
        found: str | None = connection.scalar(
            select(NOTICES.c.value).where(NOTICES.c.name == name, NOTICES.c.expires > now)
        )
        if value and (replace or found is None):
            connection.execute(delete(NOTICES).where(NOTICES.c.expires <= now))
            upsert(connection, NOTICES, [{"name": name, "value": value.decode(), "expires": now + seconds}])
    return found.encode() if found else None
