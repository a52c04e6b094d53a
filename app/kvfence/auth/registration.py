"""One holder of a tenant's name."""

import json
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple, Self

from kvfence.policy.models import ApiKey, KeyRole, KeySettings, Limits

SWITCHED_OFF = '{"disabled":true}'
"""The settings of a holder that has none of its own, so that they can grant nothing."""
YEAR_9999 = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
MAX_KEY_IDS = 1000
MAX_KEY_IDS_OF_ENTRY = 100
_UNCONFIRMED = "unconfirmed-"


def subject_of(name: str, incarnation: str = "") -> str:
    """Returns what a tenant's keys are derived from. No name holds a line feed."""
    return f"{name}\n{incarnation}" if incarnation else name


def split_subject(subject: str) -> tuple[str, str]:
    name, _, incarnation = subject.partition("\n")
    return name, incarnation


def is_unconfirmed(incarnation: str) -> bool:
    return incarnation.startswith(_UNCONFIRMED)


def _joined(key_ids: str, more: Iterable[str]) -> str:
    return " ".join([*dict.fromkeys([*key_ids.split(), *more])][-MAX_KEY_IDS:])


class IssuedKey(NamedTuple):
    """A key as the database has it. `models` and `limit_policy` are JSON, and None stands for a default."""

    digest: str
    name: str | None
    expires: float | None
    models: str | None = None
    limit_policy: str | None = None
    user: str | None = None
    role: KeyRole | None = None

    @classmethod
    def of(cls, digest: str, key: KeySettings) -> Self:
        expires = key.expires.timestamp() if key.expires else None
        models = None if key.models is None else json.dumps(key.models)
        limits = key.limit_policy.model_dump_json(exclude_none=True)
        return cls(digest, key.name, expires, models, None if limits == "{}" else limits, key.user, key.role)

    def settings(self) -> ApiKey:
        """They were checked when they were written."""
        return ApiKey.model_construct(
            digest=self.digest,
            name=self.name,
            expires=None if self.expires is None else datetime.fromtimestamp(min(self.expires, YEAR_9999), UTC),
            models=None if self.models is None else tuple(json.loads(self.models)),
            limit_policy=Limits.model_validate_json(self.limit_policy or "{}"),
            user=self.user,
            role=self.role,
        )

    @property
    def id(self) -> str:
        return self.digest.removeprefix("sha256:")[:12]


class Registration(NamedTuple):
    """A tenant as the database has it. Its settings stay JSON until it is used, so that 100,000 of them cost little."""

    name: str
    incarnation: str
    """It is drawn anew each time that the name is taken, so that a new holder inherits nothing.

    It is empty for a tenant of the files that is the first to hold its name, and so is the same without a database.
    """
    plan: str | None = None
    settings: str = SWITCHED_OFF
    removed: bool = False
    in_files: bool = False
    """Whether the policy's files have its settings and keys."""
    began_at: float = 0
    """When it took the name, or 0 if that may have been before the database kept such times."""
    is_successor: bool = False
    """Whether the name is known to have had an earlier holder."""
    switched_at: float = 0
    """When it was last suspended or resumed."""
    key_ids: str = ""
    """The ids of the keys that the files have had for it, with spaces. An entry with one is the same customer's."""
    former_key_ids: str = ""
    """The same for every holder of the name that has ended, even if it was then resumed."""
    is_missed: bool = False
    """Whether it was removed only because a gateway started without it, perhaps with the wrong files."""
    keys: tuple[IssuedKey, ...] = ()
    revoked: tuple[str, ...] = ()
    """The digests of its revoked keys."""

    @classmethod
    def unconfirmed(cls, name: str, now: float) -> Self:
        """Stands in for a tenant of the files until the database has said which holder it is. It inherits nothing."""
        return cls(name, _UNCONFIRMED + secrets.token_hex(8), in_files=True, began_at=now, is_successor=True)

    @classmethod
    def after(cls, former: "Registration | None", name: str, now: float) -> Self:
        """Returns a new holder, which is later than the former whatever the clock says."""
        began_at = max(now, former.began_at + 0.001) if former else now
        key_ids = former.ended().former_key_ids if former else ""
        return cls(name, secrets.token_hex(8), began_at=began_at, is_successor=bool(former), former_key_ids=key_ids)

    @property
    def subject(self) -> str:
        return subject_of(self.name, self.incarnation)

    def ended(self) -> Self:
        if self.removed and not self.is_missed:
            return self
        keyless = self._replace(key_ids="", former_key_ids=_joined(self.former_key_ids, self.key_ids.split()))
        return keyless._replace(removed=True, plan=None, settings="{}", is_missed=False, keys=(), revoked=())

    def resumed(self, now: float) -> Self:
        switched_at = max(now, self.switched_at + 0.001)
        return self._replace(removed=False, settings=SWITCHED_OFF, is_missed=False, switched_at=switched_at)

    def has_one_of(self, key_ids: frozenset[str]) -> bool:
        return not key_ids.isdisjoint(self.key_ids.split())

    def admits(self, key_ids: frozenset[str]) -> bool:
        """Whether an entry of the files with these keys may be served as this holder."""
        if self.has_one_of(key_ids):
            return True
        return key_ids.isdisjoint(self.former_key_ids.split()) and not self.yields_to(key_ids)

    def yields_to(self, key_ids: frozenset[str]) -> bool:
        """A holder with only an ended one's keys may come from old files, so other keys mean a new customer."""
        own, former = set(self.key_ids.split()), set(self.former_key_ids.split())
        return bool(own) and own <= former and key_ids.isdisjoint(former)

    def knowing(self, key_ids: frozenset[str]) -> Self:
        """It only adds, so that gateways whose files differ do not keep overwriting each other."""
        known = _joined(self.key_ids, sorted(key_ids)[:MAX_KEY_IDS_OF_ENTRY])
        return self if known == self.key_ids else self._replace(key_ids=known)

    def replaced(self, other: "Registration") -> bool:
        """Whether this holder took the name after the other had lost it."""
        return self.is_successor and self.incarnation != other.incarnation and self.began_at > other.began_at
