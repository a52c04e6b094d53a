"""The database's record of erases."""

from sqlalchemy import Connection, delete, select

from kvfence.auth.erasures import EVERYTHING, MAX_TARGETS
from kvfence.registry.database import Database, WriteLock, next_revision, upsert
from kvfence.registry.schema import ERASURES


def record_erasure(database: Database, subject: str, target: str, at: int) -> None:
    with database.writing(WriteLock.ERASURES) as connection:
        _raise_to(connection, subject, target, at)
        newest_first = (
            select(ERASURES.c.erased_at).where(ERASURES.c.subject == subject).order_by(ERASURES.c.erased_at.desc())
        )
        # Past the limit, the oldest erase is widened into one of all that was stored before it.
        if widened := connection.scalar(
            newest_first.where(ERASURES.c.target != EVERYTHING).offset(MAX_TARGETS).limit(1)
        ):
            _raise_to(connection, subject, EVERYTHING, widened)
            narrow = ERASURES.c.subject == subject, ERASURES.c.target != EVERYTHING
            connection.execute(delete(ERASURES).where(*narrow, ERASURES.c.erased_at <= widened))


def _raise_to(connection: Connection, subject: str, target: str, at: int) -> None:
    named = ERASURES.c.subject == subject, ERASURES.c.target == target
    if at > (connection.scalar(select(ERASURES.c.erased_at).where(*named)) or 0):
        row = {"subject": subject, "target": target, "erased_at": at, "revision": next_revision(connection, ERASURES)}
        upsert(connection, ERASURES, [row])
