"""Reads and writes the database's tenants and keys. Each write is one transaction, and is safe to repeat."""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import orjson
from sqlalchemy import ColumnElement, Connection, Row, delete, insert, inspect, select, update

from kvfence.auth.keys import digest_of
from kvfence.auth.registration import IssuedKey, Registration
from kvfence.errors import RequestError, key_not_found, tenant_not_found
from kvfence.policy.models import KeySettings, TenantSettings
from kvfence.registry.database import Database, WriteLock, next_revision, upsert
from kvfence.registry.schema import CHANGES, KEYS, TENANTS

MAX_KEYS = 1000
_NOBODYS_KEY = "No tenant of the database has that key."

Json = dict[str, Any]
Amendment = Callable[[str, Registration | None], Registration | None]
"""Takes a name and its row, and returns the row as it should be."""
_COLUMNS = Registration._fields[:-2]


class KeyOrder(NamedTuple):
    settings: KeySettings
    request: str | None
    """The digest of the request's Idempotency-Key."""
    make: Callable[[str], str]
    """Makes the key from a random value. With a `request`, the same value gives the same key."""


def load(connection: Connection, names: Sequence[str], is_range: bool = False) -> dict[str, Registration]:
    """`is_range` says that the names follow each other in the database's order, which makes for a cheaper query."""

    def named(column: ColumnElement[str]) -> ColumnElement[bool]:
        return column.between(names[0], names[-1]) if is_range else column.in_(names)

    keys: defaultdict[tuple[str, str], list[IssuedKey]] = defaultdict(list)
    revoked: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    columns = select(KEYS.c.tenant, KEYS.c.incarnation, KEYS.c.revoked, *(KEYS.c[name] for name in IssuedKey._fields))
    for tenant, incarnation, is_revoked, *key in connection.execute(columns.where(named(KEYS.c.tenant))).all():
        if is_revoked:
            revoked[tenant, incarnation].append(key[0])
        else:
            keys[tenant, incarnation].append(IssuedKey(*key))
    rows = connection.execute(select(*(TENANTS.c[name] for name in _COLUMNS)).where(named(TENANTS.c.name))).all()
    return {
        row.name: Registration._make((*row, *(tuple(sorted(held.get(row[:2], ()))) for held in (keys, revoked))))
        for row in rows
    }


def own_tenants(connection: Connection) -> ColumnElement[bool]:
    """Selects the database's own live tenants, for a command that may run before a gateway has migrated it."""
    has_files = any(column["name"] == "in_files" for column in inspect(connection).get_columns(TENANTS.name))
    return ~TENANTS.c.removed & ~TENANTS.c.in_files if has_files else ~TENANTS.c.removed


def has_tenant(database: Database, name: str) -> bool:
    with database.reading() as connection:
        if not inspect(connection).has_table(TENANTS.name):
            return False
        return bool(connection.scalar(select(TENANTS.c.name).where(TENANTS.c.name == name, own_tenants(connection))))


def is_suspended(settings: str) -> bool:
    return TenantSettings(disabled=orjson.loads(settings).get("disabled", False)).disabled


class TenantTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, name: str, change: Callable[[Json | None], Json]) -> tuple[Registration, bool]:
        """`change` takes the settings, or None for a name that is free. Also returns whether the tenant is new."""
        with self._database.writing(WriteLock.TENANTS) as connection:
            row, now = _own_row(connection, name), time.time()
            old = row if row and not row.removed else None
            settings = change(orjson.loads(old.settings) if old else None)
            new = old or Registration.after(row, name, now)
            new = new._replace(plan=settings.get("plan"), settings=orjson.dumps(settings).decode())
            if is_suspended(new.settings) != bool(old and is_suspended(old.settings)):
                new = new._replace(switched_at=max(now, new.switched_at + 0.001))
            _replace(connection, [(row, new)])
            return new, old is None

    def remove(self, name: str) -> Registration:
        """Returns the tenant, with the keys that this call has revoked."""
        with self._database.writing(WriteLock.TENANTS) as connection:
            if (row := _own_row(connection, name)) is None or row.in_files:
                raise tenant_not_found()
            _replace(connection, [(row, row.ended())])
            return row

    def amend(self, names: Sequence[str], amendment: Amendment) -> int:
        """Returns how many rows it has changed."""
        with self._database.writing(WriteLock.TENANTS) as connection:
            rows = load(connection, names)
            pairs = [(old, new) for name in names if (new := amendment(name, old := rows.get(name))) and new != old]
            if pairs:
                _replace(connection, pairs)
            return len(pairs)

    def issue_key(self, name: str, order: KeyOrder) -> tuple[str, IssuedKey]:
        with self._database.writing(WriteLock.TENANTS) as connection:
            if (tenant := _own_row(connection, name)) is None or tenant.removed:
                raise tenant_not_found()
            repeats = select(KEYS).where(KEYS.c.tenant == name, KEYS.c.request == order.request)
            if order.request and (earlier := connection.execute(repeats).first()):
                return _made_again(earlier, order)
            if len(tenant.keys) >= MAX_KEYS:
                raise RequestError(409, "too_many_keys", f"A tenant may have {MAX_KEYS} keys. Revoke one first.")
            api_key = order.make(nonce := secrets.token_hex(16))
            key = IssuedKey.of(digest_of(api_key), order.settings)
            owner = {"tenant": name, "incarnation": tenant.incarnation}
            retry = {"request": order.request, "nonce": order.request and nonce}
            connection.execute(insert(KEYS).values(**key._asdict(), **owner, **retry, revoked=False))
            announce(connection, name)
            return api_key, key

    def change_key(self, name: str, key_id: str, change: Callable[[IssuedKey], KeySettings]) -> IssuedKey:
        with self._database.writing(WriteLock.TENANTS) as connection:
            if (tenant := _own_row(connection, name)) is None or tenant.removed:
                raise tenant_not_found()
            if (old := next((key for key in tenant.keys if key.id == key_id), None)) is None:
                raise key_not_found()
            new = IssuedKey.of(old.digest, change(old))
            connection.execute(update(KEYS).where(KEYS.c.digest == old.digest).values(**new._asdict()))
            announce(connection, name)
            return new

    def revoke_key(self, name: str | None, key_id: str, is_allowed: Callable[[str], bool] = lambda _: True) -> str:
        """Without a name, the key may be any allowed tenant's. Returns whose it is."""
        with self._database.writing(WriteLock.TENANTS) as connection:
            named = [KEYS.c.digest.startswith(f"sha256:{key_id}", autoescape=True)]
            named += [KEYS.c.tenant == name] if name else []
            owners: list[str] = list(
                filter(is_allowed, connection.scalars(select(KEYS.c.tenant).where(*named).distinct()).all())
            )
            if not owners:
                raise key_not_found() if name else RequestError(404, "key_not_found", _NOBODYS_KEY)
            if len(owners) > 1:
                raise RequestError(409, "key_ambiguous", "Several tenants have a key with that id. Name the tenant.")
            connection.execute(update(KEYS).where(*named, KEYS.c.tenant == owners[0]).values(revoked=True))
            announce(connection, owners[0])
            return owners[0]


def _own_row(connection: Connection, name: str) -> Registration | None:
    row = load(connection, [name]).get(name)
    if row and row.in_files and not row.removed:
        raise RequestError(409, "tenant_read_only", "This tenant is from another gateway's files. Change it there.")
    return row


def _replace(connection: Connection, pairs: Sequence[tuple[Registration | None, Registration]]) -> None:
    """Writes each new row over the old, and takes away the keys that it lacks."""
    upsert(connection, TENANTS, [{column: getattr(new, column) for column in _COLUMNS} for _, new in pairs])
    for old, new in pairs:
        if old and (old.keys or old.revoked) and (new.removed or new.incarnation != old.incarnation):
            connection.execute(delete(KEYS).where(KEYS.c.tenant == old.name))
        elif old and (revoked := [key.digest for key in {*old.keys} - {*new.keys}]):
            connection.execute(update(KEYS).where(KEYS.c.digest.in_(revoked)).values(revoked=True))
    announce(connection, *(new.name for _, new in pairs))


def announce(connection: Connection, *names: str) -> None:
    numbered = enumerate(names, next_revision(connection, CHANGES))
    connection.execute(insert(CHANGES), [{"revision": revision, "tenant": name} for revision, name in numbered])


def _made_again(earlier: Row[Any], order: KeyOrder) -> tuple[str, IssuedKey]:
    api_key, key = order.make(earlier.nonce), IssuedKey._make(getattr(earlier, name) for name in IssuedKey._fields)
    if earlier.revoked or key != IssuedKey.of(digest_of(api_key), order.settings):
        message = f"This Idempotency-Key made the key {key.id}, which is revoked or cannot be made again. Use another."
        raise RequestError(409, "idempotency_key_used", message)
    return api_key, key
