"""Checks that the policy's operators can get in, and says what they change for Prometheus."""

from collections.abc import AsyncIterator

from kvfence.admin.access import are_metrics_open
from kvfence.cli.check.result import CheckResult
from kvfence.errors import RequestError
from kvfence.policy.models import Policy
from kvfence.settings import Settings
from kvfence.telemetry.logs import open_log


async def check_operators(settings: Settings, policy: Policy) -> AsyncIterator[CheckResult]:
    if not are_metrics_open(policy):
        yield CheckResult("operators", "ok", "Some are confined, so /metrics needs an unconfined viewer's key.")
    has_groups = any(entry.groups for entry in policy.operators.values())
    if has_groups and not settings.oidc_issuer:
        fix = "Set KVFENCE_OIDC_ISSUER and KVFENCE_OIDC_CLIENT_ID."
        yield CheckResult("sign-on", "warning", "Operators have groups, but single sign-on is off.", fix)
    if settings.oidc_issuer and not has_groups:
        yield CheckResult("sign-on", "warning", "Nobody who signs on gets a role.", "Give an operator `groups`.")
    if settings.oidc_issuer:
        yield await _check_provider(settings, policy)


async def _check_provider(settings: Settings, policy: Policy) -> CheckResult:
    from kvfence.admin.sign_on import SignOn

    try:
        trusted = await SignOn(settings, lambda: policy, open_log()).discovered()
    except RequestError:
        finding = f"{settings.oidc_issuer} does not answer with an OpenID configuration for that issuer."
        return CheckResult("sign-on", "fault", finding, "Set KVFENCE_OIDC_ISSUER to the `iss` of its tokens.")
    return CheckResult("sign-on", "ok", f"The provider {trusted.issuer.issuer} answers.")
