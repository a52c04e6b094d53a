"""The database's record of erases."""

from sqlalchemy import Connection, delete, func, select

from kvfence.auth.erasures import EVERYTHING, MAX_TARGETS, Erasure, ErasureLog
from kvfence.auth.keys import Keyring
from kvfence.registry.database import Database, WriteLock, next_revision, upsert
from kvfence.registry.people import forget_person, people_behind
from kvfence.registry.schema import ERASURES


def record_erasure(database: Database, keyring: Keyring, erasure: Erasure) -> None:
    subject, target, at, user = erasure
    with database.writing(WriteLock.ERASURES) as connection:
        _raise_to(connection, subject, target, at)
        if user:
            forget_person(connection, keyring, subject, user)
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


def has_erasure(connection: Connection, subject: str, target: str, at: int) -> bool:
    covering = ERASURES.c.subject == subject, ERASURES.c.target.in_((target, EVERYTHING))
    return at <= (connection.scalar(select(func.max(ERASURES.c.erased_at)).where(*covering)) or 0)


def record_lost_erasures(database: Database, keyring: Keyring, log: ErasureLog) -> int:
    """Writes the erases that this process knows of and the database lacks. Returns their number."""
    lost = []
    with database.reading() as connection:
        for subject, times in log.times_by_subject().items():
            rows = connection.execute(select(ERASURES).where(ERASURES.c.subject == subject))
            held = {row.target: row.erased_at for row in rows}
            missing = {
                target: at for target, at in times.items() if at > max(held.get(target, 0), held.get(EVERYTHING, 0))
            }
            people = people_behind(connection, subject, missing) if missing else {}
            lost += [Erasure(subject, target, at, people.get(target)) for target, at in missing.items()]
    for erasure in lost:
        record_erasure(database, keyring, erasure)
    return len(lost)


def _raise_to(connection: Connection, subject: str, target: str, at: int) -> None:
    named = ERASURES.c.subject == subject, ERASURES.c.target == target
    if at > (connection.scalar(select(ERASURES.c.erased_at).where(*named)) or 0):
        row = {"subject": subject, "target": target, "erased_at": at, "revision": next_revision(connection, ERASURES)}
        upsert(connection, ERASURES, [row])
