"""Checks what `kvfence serve` would start with."""

from collections.abc import AsyncIterator
from pathlib import Path

from kvfence.cache.semantic.models import WARNING_FIX
from kvfence.check.redis import check_redis
from kvfence.check.result import Result
from kvfence.check.upstreams import check_upstreams
from kvfence.errors import ConfigError
from kvfence.http.listener import server_tls
from kvfence.pipeline.snapshot import SnapshotBuilder
from kvfence.policy.loader import load_policy
from kvfence.settings import Settings, load_settings


async def results(policy_path: Path | None) -> AsyncIterator[Result]:
    """Stops at a fault that leaves nothing more to check."""
    subject = "settings"
    try:
        settings = load_settings(policy=policy_path)
        server_tls(settings)
        yield _settings(settings)
        subject = "policy"
        snapshot = SnapshotBuilder(settings)(load_policy(settings.policy))
    except ConfigError as error:
        yield Result(subject, "fault", str(error))
        return
    policy = snapshot.policy
    yield Result("policy", "ok", f"Tenants: {len(policy.tenants)}. Upstreams: {len(policy.upstreams)}.")
    if snapshot.semantic and snapshot.semantic.warning:
        yield Result("semantic", "warning", snapshot.semantic.warning, WARNING_FIX)
    quotas = map(policy.cache_policy_of, policy.tenants)
    for result in await check_redis(settings.redis_url, quotas, settings.store_memory):
        yield result
    for result in await check_upstreams(snapshot.router):
        yield result


def _settings(settings: Settings) -> Result:
    if settings.audit_log and not settings.audit_log.parent.is_dir():
        return Result("settings", "fault", "The audit log's folder does not exist.", "Correct KVFENCE_AUDIT_LOG.")
    return Result("settings", "ok", f"It would listen on {settings.listen}.")
