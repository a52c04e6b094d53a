"""The newest generation that this process has seen of each tenant, whatever Redis says later.

A generation is 16 bytes: a time in milliseconds (6 bytes, big-endian), 2 random bytes, and a MAC of those 8 under the
tenant's key. Generations therefore sort by age, and nobody without the secret can make one. Earlier releases wrote 16
random bytes. Such a generation is unsigned, and has no place in the order.
"""

import hmac
import secrets
from dataclasses import dataclass

from kvfence.store.contract import Clock
from kvfence.store.terms import now_ms
from kvfence.tenancy.scope import Scope

_TIME_END, _STAMP_END, _END = 6, 8, 16


@dataclass(slots=True)
class _Known:
    scope: Scope
    generation: bytes
    is_proposal: bool = True
    """This process made it up for a tenant that may have none yet, so it gives way to whatever Redis holds."""


class Generations:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._known: dict[str, _Known] = {}

    @property
    def scopes(self) -> list[Scope]:
        """One for each tenant that this process has dealt with."""
        return [known.scope for known in self._known.values()]

    def current(self, scope: Scope) -> bytes:
        return self._of(scope).generation

    def advance(self, scope: Scope) -> None:
        known = self._of(scope)
        known.generation, known.is_proposal = self._successor(scope, known.generation), False

    def confirm(self, scope: Scope, generation: bytes) -> None:
        """Takes a generation in which a script has run. If that was a proposal, Redis has now accepted it."""
        known = self._of(scope)
        known.is_proposal = known.is_proposal and generation != known.generation

    def observe(self, scope: Scope, stored: bytes) -> None:
        """Takes a generation that Redis held. The current one is then that one, or a newer one to put in its place."""
        known = self._of(scope)
        if known.is_proposal or stored == known.generation:
            known.generation, known.is_proposal = stored, False
        elif not _is_signed(scope, stored):
            # It is a forgery, a rollback, or an erase by an earlier release. Only a new one is safe in all three cases.
            self.advance(scope)
        elif not _is_signed(scope, known.generation) or stored > known.generation:
            known.generation = stored

    def announced(self, namespace: str, generation: bytes) -> None:
        """Anyone who can reach Redis can announce, so only a signed generation counts."""
        known = self._known.get(namespace)
        if known and _is_signed(known.scope, generation):
            self.observe(known.scope, generation)

    def _of(self, scope: Scope) -> _Known:
        known = self._known.get(scope.namespace)
        if known is None:
            known = self._known[scope.namespace] = _Known(scope, self._successor(scope, b""))
        return known

    def _successor(self, scope: Scope, former: bytes) -> bytes:
        """It is newer than the former even if this process's clock is behind that of the former's maker."""
        earliest = int.from_bytes(former[:_TIME_END]) + 1 if _is_signed(scope, former) else 0
        stamp = max(now_ms(self._clock), earliest).to_bytes(_TIME_END) + secrets.token_bytes(_STAMP_END - _TIME_END)
        return _signed(scope, stamp)


def _signed(scope: Scope, stamp: bytes) -> bytes:
    return (stamp + scope.generation_mac(stamp))[:_END]


def _is_signed(scope: Scope, generation: bytes) -> bool:
    return hmac.compare_digest(generation, _signed(scope, generation[:_STAMP_END]))
