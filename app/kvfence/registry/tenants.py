"""Reads and writes the database's tenants and keys. Each write is one transaction, and is safe to repeat."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import orjson
from sqlalchemy import ColumnElement, Connection, Row, delete, insert, select, update

from kvfence.auth.keys import digest_of
from kvfence.auth.roster import IssuedKey, Registration
from kvfence.errors import RequestError, tenant_not_found
from kvfence.registry.database import Database, WriteLock, next_revision, upsert
from kvfence.registry.schema import CHANGES, KEYS, TENANTS

MAX_KEYS = 1000

Json = dict[str, Any]


class KeyOrder(NamedTuple):
    name: str | None
    expires: float | None
    request: str | None
    """The digest of the request's Idempotency-Key."""
    make: Callable[[str], str]
    """Makes the key from a random value. With a `request`, the same value gives the same key."""


def load(connection: Connection, names: Sequence[str], is_range: bool = False) -> dict[str, Registration]:
    """`is_range` says that the names follow each other in the database's order, which makes for a cheaper query."""

    def named(column: ColumnElement[str]) -> ColumnElement[bool]:
        return column.between(names[0], names[-1]) if is_range else column.in_(names)

    keys: defaultdict[tuple[str, str], list[IssuedKey]] = defaultdict(list)
    columns = select(KEYS.c.tenant, KEYS.c.incarnation, KEYS.c.digest, KEYS.c.name, KEYS.c.expires)
    for tenant, incarnation, *key in connection.execute(columns.where(named(KEYS.c.tenant), ~KEYS.c.revoked)).all():
        keys[tenant, incarnation].append(IssuedKey(*key))
    rows = connection.execute(select(TENANTS).where(named(TENANTS.c.name), ~TENANTS.c.removed)).all()
    return {
        name: Registration(name, incarnation, plan, settings, tuple(sorted(keys.get((name, incarnation), ()))))
        for name, incarnation, plan, settings, _ in rows
    }


class TenantTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, name: str, change: Callable[[Json | None], Json]) -> tuple[Registration, bool]:
        """`change` takes the settings, or None for a name that is free. Also returns whether the tenant is new."""
        with self._database.writing(WriteLock.TENANTS) as connection:
            row = _row_of(connection, name)
            old = row if row and not row.removed else None
            settings = change(orjson.loads(old.settings) if old else None)
            incarnation = old.incarnation if old else secrets.token_hex(8)
            values = {
                "incarnation": incarnation,
                "plan": settings.get("plan"),
                "settings": orjson.dumps(settings).decode(),
            }
            upsert(connection, TENANTS, [{"name": name, "removed": False, **values}])
            _announce(connection, name)
            return load(connection, [name])[name], old is None

    def remove(self, name: str) -> Registration:
        """Returns the tenant, with the keys that this call has revoked."""
        with self._database.writing(WriteLock.TENANTS) as connection:
            if (row := _row_of(connection, name)) is None:
                raise tenant_not_found()
            removed = load(connection, [name]).get(name) or Registration(name, row.incarnation)
            connection.execute(
                update(TENANTS).where(TENANTS.c.name == name).values(removed=True, plan=None, settings="{}")
            )
            connection.execute(delete(KEYS).where(KEYS.c.tenant == name))
            _announce(connection, name)
            return removed

    def issue_key(self, name: str, order: KeyOrder) -> tuple[str, IssuedKey]:
        with self._database.writing(WriteLock.TENANTS) as connection:
            if (tenant := load(connection, [name]).get(name)) is None:
                raise tenant_not_found()
            repeats = select(KEYS).where(KEYS.c.tenant == name, KEYS.c.request == order.request)
            if order.request and (earlier := connection.execute(repeats).first()):
                return _made_again(earlier, order)
            if len(tenant.keys) >= MAX_KEYS:
                raise RequestError(409, "too_many_keys", f"A tenant may have {MAX_KEYS} keys. Revoke one first.")
            api_key = order.make(nonce := secrets.token_hex(16))
            key = IssuedKey(digest_of(api_key), order.name, order.expires)
            owner = {"tenant": name, "incarnation": tenant.incarnation}
            retry = {"request": order.request, "nonce": order.request and nonce}
            connection.execute(insert(KEYS).values(**key._asdict(), **owner, **retry, revoked=False))
            _announce(connection, name)
            return api_key, key

    def revoke_key(self, name: str, key_id: str) -> None:
        with self._database.writing(WriteLock.TENANTS) as connection:
            named = KEYS.c.tenant == name, KEYS.c.digest.startswith(f"sha256:{key_id}", autoescape=True)
            if not connection.execute(update(KEYS).where(*named).values(revoked=True)).rowcount:
                raise RequestError(404, "key_not_found", "This tenant has no such key. Its /keys route lists them.")
            _announce(connection, name)


def _row_of(connection: Connection, name: str) -> Row[Any] | None:
    return connection.execute(select(TENANTS).where(TENANTS.c.name == name)).first()


def _announce(connection: Connection, name: str) -> None:
    connection.execute(insert(CHANGES).values(revision=next_revision(connection, CHANGES), tenant=name))


def _made_again(earlier: Row[Any], order: KeyOrder) -> tuple[str, IssuedKey]:
    api_key, key = order.make(earlier.nonce), IssuedKey(earlier.digest, earlier.name, earlier.expires)
    if earlier.revoked or key != (digest_of(api_key), order.name, order.expires):
        message = f"This Idempotency-Key made the key {key.id}, which is revoked or cannot be made again. Use another."
        raise RequestError(409, "idempotency_key_used", message)
    return api_key, key
