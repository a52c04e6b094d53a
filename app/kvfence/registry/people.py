"""Replaces an erased person's name with their tag, in the ledger and in the keys."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Connection, delete, select, update

from kvfence.auth.erasures import name_target, user_tag
from kvfence.auth.keys import Keyring
from kvfence.auth.registration import IssuedKey, split_subject, subject_of
from kvfence.registry.database import WriteLock, lock, upsert
from kvfence.registry.schema import ERASURES, KEYS, SUMMED, USAGE
from kvfence.registry.tenants import announce

MAX_NAME_BYTES = 256
"""PostgreSQL refuses an index entry of more than 2,704 bytes, and one refused row would block every flush."""

Json = dict[str, Any]


def fits_ledger(user: str) -> bool:
    return len(user.encode()) <= MAX_NAME_BYTES and "\0" not in user


def forget_person(connection: Connection, keyring: Keyring, subject: str, user: str) -> None:
    """It belongs in the transaction that records the erase, so that each flush comes before both or after both."""
    if "\0" in user:
        return  # No table holds such a name, and PostgreSQL could not be asked for it.
    lock(connection, WriteLock.TENANTS, WriteLock.USAGE)
    tag = user_tag(keyring.keys_of(subject), subject, user)
    key_ids = _forget_in_keys(connection, subject, user, tag)
    tenant, incarnation = split_subject(subject)
    held = USAGE.c.tenant == tenant, USAGE.c.incarnation == incarnation
    if rows := connection.execute(select(USAGE).where(*held, USAGE.c.user == user)).all():
        connection.execute(delete(USAGE).where(*held, USAGE.c.user == user))
        upsert(connection, USAGE, [_with_tag(row._asdict(), tag) for row in rows], adding=SUMMED)
    # A key may have been in use, and named after the person, before it was given its `user`.
    if key_ids := key_ids | {row.key_id for row in rows if row.key_name}:
        of_keys = *held, USAGE.c.key_id.in_(key_ids)
        names = connection.scalars(select(USAGE.c.key_name).where(*of_keys).distinct())
        if telling := [name for name in names if _tells_of(name, user)]:
            connection.execute(update(USAGE).where(*of_keys, USAGE.c.key_name.in_(telling)).values(key_name=tag))


def _forget_in_keys(connection: Connection, subject: str, user: str, tag: str) -> set[str]:
    """Returns the ids of the person's keys, revoked or not."""
    tenant, incarnation = split_subject(subject)
    theirs = KEYS.c.tenant == tenant, KEYS.c.incarnation == incarnation, KEYS.c.user == user
    keys = connection.execute(select(KEYS.c.digest, KEYS.c.name).where(*theirs)).all()
    for digest, name in keys:
        changes = {"user": tag, "name": tag if _tells_of(name or "", user) else name}
        connection.execute(update(KEYS).where(KEYS.c.digest == digest).values(changes))
    if keys:
        announce(connection, tenant)
    return {IssuedKey(digest, name, None).id for digest, name in keys}


def people_behind(connection: Connection, subject: str, targets: Collection[str]) -> dict[str, str]:
    """Returns the name behind each of these erases' targets, if the database holds it."""
    tenant = split_subject(subject)[0]
    found: dict[str, str] = {}
    for table in (USAGE, KEYS):
        names = connection.scalars(select(table.c.user).where(table.c.tenant == tenant, table.c.user != "").distinct())
        found |= {target: name for name in names if (target := name_target(subject, name)) in targets}
    return found


def without_erased(connection: Connection, keyring: Keyring, rows: Iterable[Json]) -> list[Json]:
    """Tags an erased person's usage up to the day after the erase, by when every request then in flight has ended.

    A credential that still names the person after that makes new rows with the name.
    """
    targeted = [(row, row["user"] and name_target(_subject_of(row), row["user"])) for row in rows]
    last_days = {}
    if targets := {target for _, target in targeted if target}:
        subjects = {_subject_of(row) for row, target in targeted if target}
        erases = select(ERASURES).where(ERASURES.c.subject.in_(subjects), ERASURES.c.target.in_(targets))
        last_days = {erase.target: _day_after(erase.erased_at) for erase in connection.execute(erases)}
    return [
        tagged(keyring, row) if row["day"] <= last_days.get(target, "") or not fits_ledger(row["user"]) else row
        for row, target in targeted
    ]


def tagged(keyring: Keyring, row: Json) -> Json:
    """Returns a row of the ledger without its person's name."""
    subject = _subject_of(row)
    return _with_tag(row, user_tag(keyring.keys_of(subject), subject, row["user"])) if row["user"] else row


def _with_tag(row: Json, tag: str) -> Json:
    return row | {"user": tag, "key_name": tag if _tells_of(row["key_name"], row["user"]) else row["key_name"]}


def _tells_of(key_name: str, user: str) -> bool:
    """The key `Ann's laptop` tells of ann@example.com."""
    return (user.partition("@")[0] or user).casefold() in key_name.casefold()


def _subject_of(row: Json) -> str:
    return subject_of(row["tenant"], row["incarnation"])


def _day_after(milliseconds: int) -> str:
    return (datetime.fromtimestamp(milliseconds / 1000, UTC).date() + timedelta(days=1)).isoformat()
