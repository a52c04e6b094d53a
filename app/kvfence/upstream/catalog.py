"""The models that a tenant can use, as the upstreams list them."""

import asyncio
from collections.abc import Mapping

from kvfence.errors import UpstreamError
from kvfence.protocol.reading import Json
from kvfence.tenancy.tenant import Tenant
from kvfence.upstream.client import UpstreamClient, invalid_reply
from kvfence.upstream.routing import Router, Upstream

LIST_SECONDS = 10
# Engines also list such things as the path of the weights.
_PUBLIC_FIELDS = ("id", "object", "created", "owned_by", "max_model_len")


async def models_at(client: UpstreamClient, upstream: Upstream, url: str) -> list[Json]:
    try:
        async with asyncio.timeout(LIST_SECONDS), client.open(upstream, url + "/v1/models") as reply:
            listed = (await reply.json()).get("data")
    except TimeoutError:
        raise UpstreamError(
            504, "upstream_timeout", "The upstream did not list its models in time.", is_outage=True
        ) from None
    if type(listed) is not list or not all(type(model) is dict and type(model.get("id")) is str for model in listed):
        raise invalid_reply()
    return [{name: model[name] for name in _PUBLIC_FIELDS if name in model} for model in listed]


async def model_names_at(client: UpstreamClient, upstream: Upstream, url: str) -> list[str]:
    """Those that the policy sends there. For an engine that is up but has no list, those that the policy spells out."""
    try:
        return [model["id"] for model in await models_at(client, upstream, url) if upstream.serves(model["id"])]
    except UpstreamError as error:
        if error.is_outage or error.code == "upstream_unauthorized":
            raise
        named = [
            upstream.policy.aliases.get(name, name) for name in (*upstream.policy.models, *upstream.policy.aliases)
        ]
        return [name for name in dict.fromkeys(named) if "*" not in name]


def _with_aliases(models: list[Json], aliases: Mapping[str, str]) -> list[Json]:
    by_name = {model["id"]: model for model in models}
    aliased = [{**by_name[name], "id": alias} for alias, name in aliases.items() if name in by_name]
    return [*(model for model in models if model["id"] not in aliases), *aliased]


async def models_for(client: UpstreamClient, router: Router, tenant: Tenant) -> list[Json]:
    """An upstream that is down is left out, unless all are."""
    failures: list[UpstreamError] = []

    async def served_by(upstream: Upstream) -> list[Json]:
        for url in upstream.policy.url:
            try:
                models = _with_aliases(await models_at(client, upstream, url), upstream.policy.aliases)
            except UpstreamError as error:
                failure = error
            else:
                return [
                    one for one in models if tenant.may_use(one["id"]) and router.find(tenant, one["id"]) is upstream
                ]
        failures.append(failure)
        return []

    listings = await asyncio.gather(*map(served_by, router.open_to(tenant)))
    if failures and len(failures) == len(listings):
        raise failures[0]
    return [model for listing in listings for model in listing]
