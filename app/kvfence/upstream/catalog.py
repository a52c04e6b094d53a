"""The models that a tenant can use, as the upstreams list them."""

import asyncio
import contextvars
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kvfence.apis.content import Json
from kvfence.auth.tenant import Tenant
from kvfence.errors import UpstreamError
from kvfence.upstream.client import JsonSource, UpstreamClient, invalid_reply
from kvfence.upstream.own_calls import despite_shedding
from kvfence.upstream.routing import Router, Upstream, engine_urls

LIST_SECONDS = 10
CACHED_SECONDS = 5
# Other fields are withheld from tenants, since engines also list such things as the path of the weights.
_PUBLIC_FIELDS = ("id", "object", "created", "owned_by", "max_model_len")

OnListed = Callable[[str, list[Json]], None]
"""Takes a replica's URL, and the models that it has just listed."""


async def models_at(client: JsonSource, upstream: Upstream, url: str, on_listed: OnListed | None = None) -> list[Json]:
    try:
        async with asyncio.timeout(LIST_SECONDS):
            listed = (await client.fetch(upstream, url + "/v1/models")).get("data")
    except TimeoutError:
        raise UpstreamError(
            504, "upstream_timeout", "The upstream did not list its models in time.", is_outage=True
        ) from None
    if type(listed) is not list or not all(type(model) is dict and type(model.get("id")) is str for model in listed):
        raise invalid_reply()
    if on_listed:
        on_listed(url, listed)
    return listed


async def models_everywhere(
    client: UpstreamClient, upstream: Upstream, on_listed: OnListed | None = None
) -> list[Json]:
    """Returns the models of every replica that answers. An engine that is up but cannot list models adds none."""

    async def listing(url: str) -> list[Json] | UpstreamError:
        try:
            return await despite_shedding(lambda: models_at(client, upstream, url, on_listed))
        except UpstreamError as error:
            return error if error.is_transient or error.code == "upstream_unauthorized" else []

    listings = await asyncio.gather(*map(listing, await engine_urls(upstream) or upstream.policy.engines))
    if isinstance(listings[0], UpstreamError) and not any(type(one) is list for one in listings):
        raise listings[0]
    return [model for one in listings if isinstance(one, list) for model in one]


def is_adapter(model: Json) -> bool:
    return bool(model.get("parent"))


async def model_names_at(
    client: JsonSource, upstream: Upstream, url: str, known: Sequence[str] = (), on_listed: OnListed | None = None
) -> list[str]:
    """Returns the listed models that this upstream serves. Without a list, those `known` or named in the policy."""
    try:
        listed = await models_at(client, upstream, url, on_listed)
        return [model["id"] for model in listed if upstream.serves(model["id"])]
    except UpstreamError as error:
        if error.is_outage or error.code == "upstream_unauthorized":
            raise
        named = [
            upstream.policy.aliases.get(name, name) for name in (*upstream.policy.models, *upstream.policy.aliases)
        ]
        return [name for name in dict.fromkeys(known or named) if "*" not in name]


def _with_aliases(models: list[Json], aliases: Mapping[str, str]) -> list[Json]:
    by_name = {model["id"]: model for model in models}
    aliased = [{**by_name[name], "id": alias} for alias, name in aliases.items() if name in by_name]
    return [*(model for model in models if model["id"] not in aliases), *aliased]


class _Listing(NamedTuple):
    upstream: Upstream
    expires: float
    models: asyncio.Task[list[Json] | UpstreamError]


class ModelCatalog:
    """Asks an upstream for its models at most once in `CACHED_SECONDS`, however many tenants ask."""

    def __init__(self, client: UpstreamClient, known: Callable[[Upstream], list[Json]]) -> None:
        self._client, self._known = client, known
        self._listings: dict[str, _Listing] = {}

    async def models_for(self, router: Router, tenant: Tenant) -> list[Json]:
        """An upstream that is down is left out, unless all are."""
        upstreams = list(router.open_to(tenant))
        listings = await asyncio.gather(*[asyncio.shield(self._listing(upstream).models) for upstream in upstreams])
        failures = [one for one in listings if isinstance(one, UpstreamError)]
        if failures and len(failures) == len(listings):
            first = failures[0]
            raise UpstreamError(first.status, first.code, first.message, headers=first.headers)
        return [
            {name: model[name] for name in _PUBLIC_FIELDS if name in model}
            for upstream, models in zip(upstreams, listings, strict=True)
            if isinstance(models, list)
            for model in models
            if tenant.may_use(model["id"], is_adapter(model)) and router.find(tenant, model["id"]) is upstream
        ]

    def _listing(self, upstream: Upstream) -> _Listing:
        known, now = self._listings.get(upstream.name), time.monotonic()
        if known is None or known.upstream is not upstream or (known.expires <= now and known.models.done()):
            models = asyncio.create_task(self._fetch(upstream), context=contextvars.Context())
            known = self._listings[upstream.name] = _Listing(upstream, now + CACHED_SECONDS, models)
        return known

    async def _fetch(self, upstream: Upstream) -> list[Json] | UpstreamError:
        # A router's own list may not say which models are adapters, and its pods may serve different ones.
        if upstream.policy.pods and (listed := self._known(upstream)):
            return _with_aliases(listed, upstream.policy.aliases)
        for url in upstream.policy.engines:
            try:
                return _with_aliases(await models_at(self._client, upstream, url), upstream.policy.aliases)
            except UpstreamError as error:
                failure = error
        return failure
