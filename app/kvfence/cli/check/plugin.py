"""Checks that the vLLM plugin is active where the policy needs it, and that the hard partitions fit."""

from collections.abc import Collection

from kvfence.auth.tenant import Tenant
from kvfence.cli.check.result import CheckResult
from kvfence.upstream.plugin import PluginStatus

_INSTALL_FIX = "Install plugins/vllm beside vLLM, restart it, and list each replica's URL; or remove engine_tokens."
_FIT_FIX = "Lower engine_tokens or vLLM's --max-model-len, or give its KV cache more memory."
_TENANTS_SHOWN = 5


def plugin_result(
    subject: str, status: PluginStatus, partitioned: list[Tenant], tenants: Collection[Tenant]
) -> CheckResult:
    """`partitioned` has those of the tenants that have `engine_tokens` on this replica."""
    if reason := status.why_unmet(partitioned):
        fix = _FIT_FIX if status.is_active else _INSTALL_FIX
        return CheckResult(subject, "fault", f"engine_tokens cannot be honoured, since {reason}.", fix)
    if not status.is_active:
        return CheckResult(subject, "ok", f"Tenants share one KV pool, since the plugin is off: {status.why_off}.")
    resident = sorted(((status.resident_tokens.get(one.partition, 0), one.id) for one in tenants), reverse=True)
    largest = ", ".join(f"{name} {tokens:,}" for tokens, name in resident[:_TENANTS_SHOWN] if tokens)
    finding = f"The plugin is active, with a pool of {status.pool_tokens:,} tokens. Most resident: {largest or 'none'}."
    return CheckResult(subject, "ok", finding)
