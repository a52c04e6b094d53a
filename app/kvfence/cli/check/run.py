"""Checks what `kvfence serve` would start with."""

from collections.abc import AsyncIterator
from pathlib import Path

from kvfence.cli.check.operators import check_operators
from kvfence.cli.check.redis import check_redis
from kvfence.cli.check.result import CheckResult
from kvfence.cli.check.upstreams import check_upstreams
from kvfence.cli.state import with_state
from kvfence.errors import ConfigError
from kvfence.pipeline.snapshot import SnapshotBuilder
from kvfence.policy.files import read_files
from kvfence.policy.loader import policy_from
from kvfence.policy.places import naming_the_place
from kvfence.semantic.models import WARNING_FIX
from kvfence.server.listener import server_tls
from kvfence.settings import Settings, load_settings
from kvfence.upstream.routing import require_upstreams


async def results(policy_path: Path | None, offline: bool = False) -> AsyncIterator[CheckResult]:
    """Yields each check's result. Stops early if the settings or the policy do not load."""
    subject = "settings"
    try:
        settings = with_state(load_settings(policy=policy_path))
        server_tls(settings)
        yield _settings(settings)
        subject = "policy"
        policy = policy_from(files := read_files(settings.policy))
        with naming_the_place(settings.policy, files):
            require_upstreams(policy)
            # A snapshot needs the upstreams' keys and certificates, and may fetch tokenizers and models.
            snapshot = None if offline else SnapshotBuilder(settings)(policy)
    except ConfigError as error:
        yield CheckResult(subject, "fault", str(error))
        return
    yield CheckResult("policy", "ok", f"Tenants: {len(policy.tenants)}. Upstreams: {len(policy.upstreams)}.")
    if snapshot is None:
        return
    if snapshot.semantic and snapshot.semantic.warning:
        yield CheckResult("semantic", "warning", snapshot.semantic.warning, WARNING_FIX)
    quotas = map(policy.cache_policy_of, policy.tenants)
    for result in await check_redis(settings.redis_url, quotas, settings.store_memory):
        yield result
    if settings.database_url:
        from kvfence.cli.check.database import check_database

        yield check_database(settings.database_url, policy)
    async for result in check_operators(settings, policy):
        yield result
    async for result in check_upstreams(snapshot):
        yield result


def _settings(settings: Settings) -> CheckResult:
    if settings.audit_log and not settings.audit_log.parent.is_dir():
        return CheckResult("settings", "fault", "The audit log's folder does not exist.", "Correct KVFENCE_AUDIT_LOG.")
    return CheckResult("settings", "ok", f"It would listen on {settings.listen}.")
