"""Reads the receipt of an erase."""

from typing import Any


def unconfirmed_in(receipt: dict[str, Any]) -> list[str]:
    """Says what should have confirmed the erase, and has not."""
    failures = [
        f"{engine['url']} did not confirm that it freed the tenant's blocks. {engine['reason']} Erase again."
        for engine in receipt["engines"]
        if engine["has_plugin"] and not engine["confirmed"]
    ]
    if receipt["redis_replicas_confirmed"] < receipt["redis_replicas"]:
        failures += ["A Redis replica is away, or did not confirm the erase in time. Bring it back, and erase again."]
    return failures
