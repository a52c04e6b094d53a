"""Completes the commands in a remedy, so that they run as printed on this gateway's host."""

import re
import shlex
from typing import NamedTuple, Self

from kvfence.settings import Address, Settings

PROBE_KEYS = "with two tenants' keys in KVFENCE_PROBE_KEY and KVFENCE_PROBE_OTHER_KEY"
_COMMAND = re.compile(r"`(kvfence (check|key new|operator key|probe)\b[^`]*)`")


class Commands(NamedTuple):
    policy: str = "policies"
    url: str = "http://127.0.0.1:8080"

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(str(settings.policy.absolute()), own_url(settings, settings.listen))

    def completed(self, text: str, model: str | None = None) -> str:
        """A probe goes through the gateway, since a bare engine gets no salt. `model` routes it to one upstream."""

        def complete(found: re.Match[str]) -> str:
            if found[2] != "probe":
                return f"`{found[1]} --policy {quoted(self.policy)}`"
            routed = f" --model {quoted(model)}" if model else ""
            return f"`{found[1]} --url {quoted(self.url)}{routed}` ({PROBE_KEYS})"

        return _COMMAND.sub(complete, text)


def own_url(settings: Settings, listen: Address) -> str:
    """Where a command on the gateway's host reaches one of its ports."""
    address = Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host), listen.port)
    return f"{'https' if settings.tls_cert else 'http'}://{address}"


def quoted(word: str) -> str:
    """A backtick would end the command early, in the middle of a quotation."""
    return shlex.quote(word).replace("`", r"'$'\x60''")
