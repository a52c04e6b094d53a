"""Dates and reads the receipt of an erase."""

from datetime import UTC, datetime
from typing import Any


def receipt_time() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def without_engines_details(receipt: dict[str, Any]) -> dict[str, Any]:
    """Leaves of each engine only what tells whether to erase again."""
    engines = [{name: engine[name] for name in ("has_plugin", "confirmed")} for engine in receipt["engines"]]
    return {**receipt, "engines": engines}


def unconfirmed_in(receipt: dict[str, Any]) -> list[str]:
    """Says what should have confirmed the erase, and has not. An engine that has never answered may have the plugin."""
    failures = [
        f"{engine.get('url', 'An engine')} did not confirm that it freed the tenant's blocks. "
        f"{engine.get('reason', 'An admin can see why.')} Erase again."
        for engine in receipt["engines"]
        if engine["has_plugin"] is not False and not engine["confirmed"]
    ]
    if receipt["redis_replicas_confirmed"] < receipt["redis_replicas"]:
        failures += ["A Redis replica is away, or did not confirm the erase in time. Bring it back, and erase again."]
    return failures
