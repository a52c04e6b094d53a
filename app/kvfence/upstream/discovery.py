"""Discovers an upstream's engine, its models and their special tokens, and the request fields that it knows."""

import asyncio
import contextvars
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from kvfence.apis.content import Json, UnknownField
from kvfence.apis.engines import AUTO, possible_engines, recognised
from kvfence.apis.registry import APIS
from kvfence.errors import UpstreamError
from kvfence.resources.timeout import wait_at_most
from kvfence.sanitize.vocabulary import Vocabulary
from kvfence.telemetry.logs import Log
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.catalog import is_adapter, models_everywhere
from kvfence.upstream.client import ShapeChecked, UpstreamClient, suppress_lasting_errors
from kvfence.upstream.routing import Upstream, model_not_found
from kvfence.upstream.special_tokens import TokenLearner
from kvfence.upstream.weights import ModelWeights, WeightsBoard

INTERVAL_SECONDS = 60
RETRY_SECONDS = 5
RELIST_SECONDS = 1
"""The shortest interval at which requests can make an engine that listed no models be asked again."""
FIRST_ROUND_SECONDS = 10
"""How long after startup a request may wait for the first round of discovery."""
ROUND_SECONDS = 120
MAX_MODELS = 64
_POLICY_FIELDS = (
    "url",
    "pods",
    "proxy",
    "proxy_auth_env",
    "engine",
    "models",
    "aliases",
    "revision",
    "tokenizer",
    "tls",
)
_MAX_DEPTH = 8

RequestFields = Mapping[tuple[str, str, str | None], object]
"""Each field's default, by its route, its path, and the `type` of the object that holds it."""


class EngineDiscovery:
    """Polls one upstream in the background. Nothing that it learns comes from a tenant's text."""

    def __init__(
        self, client: UpstreamClient, upstream: Upstream, log: Log, former: "EngineDiscovery | None" = None
    ) -> None:
        """Until the engine answers, the engine kind, the adapters and the weights that `former` found stay in use."""
        self.upstream: Upstream = replace(upstream, found_engine=former.upstream.found_engine) if former else upstream
        self.listed: dict[str, Json] = {}
        self.models: list[str] = []
        """The names in `listed` that this upstream serves."""
        self._adapters: set[str] = former._adapters if former else set()
        self.weights: ModelWeights = ModelWeights(former.weights if former else None)
        self._client = client
        self._log = log
        self._fields: RequestFields = {}
        self._samples: dict[str, tuple[str, ...]] = {}
        self._vocabularies: dict[tuple[str, ...], Vocabulary | None] = {}
        """Keyed by token sample, so that adapters share their base model's vocabulary."""
        self._listing: asyncio.Task[UpstreamError | None] | None = None
        self._listed_at = 0.0
        self._has_learnt = False
        self.is_recognised = upstream.policy.engine != AUTO or upstream.engine.paid
        self._ready, self._woken = asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._on_new_engine: Callable[[], None] = lambda: None

    def start(self, on_new_engine: Callable[[], None], board: WeightsBoard) -> None:
        self._on_new_engine = on_new_engine
        self._tasks = [
            start_supervised("Discovery", self._run, self._log),
            start_supervised("Weights", partial(self.weights.share, board, self.upstream.name), self._log),
        ]
        asyncio.get_running_loop().call_later(FIRST_ROUND_SECONDS, self._ready.set)

    def stop(self) -> None:
        self._on_new_engine = lambda: None
        for task in self._tasks:
            task.cancel()
        self.weights.recalled.set()
        self._ready.set()

    def follows(self, reloaded: Upstream) -> bool:
        """Adopts a reloaded upstream and returns True, unless the change calls for a new discovery."""
        asked = [(one.api_key, one.policy.model_dump(include=set(_POLICY_FIELDS))) for one in (self.upstream, reloaded)]
        if asked[0] == asked[1]:
            self.upstream = replace(
                self.upstream, policy=reloaded.policy, vocabulary=reloaded.vocabulary, tls=reloaded.tls
            )
        return asked[0] == asked[1]

    @property
    def is_ready(self) -> bool:
        return self._ready.is_set() and self.weights.recalled.is_set()

    @property
    def has_answered(self) -> bool:
        return bool(self._listed_at) or self.upstream.engine.paid

    async def ready(self) -> None:
        await self._ready.wait()

    async def recognise(self) -> None:
        """Returns once the kind of engine is known. Raises `UpstreamError` if the engine is unreachable."""
        if not self.is_recognised:
            await self._list()

    async def is_adapter(self, model: str) -> bool:
        """A name that is not in the list may be an adapter that has just been loaded, so the engine is asked."""
        is_unknown = self.upstream.policy.engine == AUTO and not (self.listed or self.upstream.engine.paid)
        if (is_unknown or self.upstream.engine.has_adapters) and model not in self.models:
            if self.upstream.policy.pods and self.listed and not self.is_known_adapter(model):
                raise model_not_found()  # The pods' polls keep the list fresh, and asking them all is costly.
            with suppress(UpstreamError):
                if self.models or time.monotonic() - self._listed_at > RELIST_SECONDS:
                    await self._list()
        return self.is_known_adapter(model)

    def on_listed(self, url: str, listed: list[Json]) -> None:
        """Takes what one replica has just listed."""
        self.weights.on_listed(url, listed)
        if listed and not self._has_learnt:
            self._woken.set()  # An ingress may have answered for an engine that was still starting.
        if self.upstream.policy.pods and self.listed and any(model["id"] not in self.listed for model in listed):
            self._adapters.update(model["id"] for model in listed if is_adapter(model))
            self._take({model["id"]: model for model in listed} | self.listed)

    def _take(self, listed: dict[str, Json]) -> None:
        self.listed, self.models = listed, list(filter(self.upstream.serves, listed))

    def is_known_adapter(self, model: str) -> bool:
        # SGLang also takes an adapter as `base:adapter`.
        is_selected = model not in self.models and ":" in model and self.upstream.engine.has_adapters
        return model in self._adapters or is_selected

    def describes(self, route: str) -> bool:
        return (route, "cache_salt", None) in self._fields

    def vocabulary(self, model: str) -> Vocabulary | None:
        return self._vocabularies.get(self._samples.get(model, ()))

    def would_read(self, route: str, field: UnknownField) -> bool:
        """Whether the engine knows a field that kvfence does not, and its value is not the default."""
        path, kind = field.ref.pattern, field.kind if type(field.kind) is str else None
        if (route, path, kind) in self._fields:
            return self._fields[route, path, kind] != field.value
        if self.upstream.engine.reads(route, path, field.value):
            return True
        may_read = any(one.reads(route, path, field.value) for one in possible_engines(self.upstream.engine_name))
        return may_read and not any(described == route for described, _, _ in self._fields)

    async def _run(self) -> None:
        try:
            # A provider's API has none of these routes.
            while not self.upstream.engine.paid:
                is_done = await self.learn()
                self._has_learnt = bool(self.listed)
                self._ready.set()
                self._woken.clear()
                await wait_at_most(INTERVAL_SECONDS if is_done else RETRY_SECONDS, self._woken)
        finally:
            self._ready.set()

    async def learn(self) -> bool:
        """Asks the first replica that answers, and returns whether one did."""
        with suppress(UpstreamError):
            await self._list()
            for url in () if self.upstream.engine.paid else self.upstream.policy.engines:
                with suppress(UpstreamError, TimeoutError):
                    async with asyncio.timeout(ROUND_SECONDS):
                        await self._discover(url)
                    return True
        return False

    async def _list(self) -> None:
        """Refreshes the list of models. Concurrent callers share one call."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.create_task(self._fetch_models(), context=contextvars.Context())
        if outage := await asyncio.shield(self._listing):
            flags = {"is_outage": outage.is_outage, "never_sent": outage.never_sent}
            raise UpstreamError(outage.status, outage.code, outage.message, None, None, **flags)

    async def _fetch_models(self) -> UpstreamError | None:
        try:
            listed = await models_everywhere(self._client, self.upstream, self.weights.on_listed)
        except UpstreamError as error:
            return error
        self._listed_at, self.is_recognised = time.monotonic(), True
        if not listed:
            return None  # One failed listing does not make it another engine.
        self._take({model["id"]: model for model in listed})
        # An unlisted adapter may be on a replica that is down, so it is not forgotten.
        self._adapters.difference_update(model["id"] for model in listed)
        self._adapters.update(model["id"] for model in listed if is_adapter(model))
        former, self.upstream = self.upstream, replace(self.upstream, found_engine=recognised(listed))
        if former.engine_name != self.upstream.engine_name:
            self._log.info("engine", upstream=former.name, engine=self.upstream.engine_name)
            self._on_new_engine()
        return None

    async def _discover(self, url: str) -> None:
        """Raises if the engine is down or busy. Earlier results stay in use until they are replaced."""
        for model in self.models[:MAX_MODELS] if self.upstream.policy.tokenizer is None else ():
            with suppress_lasting_errors():
                await self._learn_tokens(url, model)
        self._samples = {model: sample for model, sample in self._samples.items() if model in self.models}
        self._vocabularies = {sample: self._vocabularies[sample] for sample in self._samples.values()}
        with suppress_lasting_errors():
            await self._learn_fields(url)

    async def _learn_tokens(self, url: str, model: str) -> None:
        learner = TokenLearner(self._client, self.upstream, url, model)
        sample = await learner.sample()
        if sample not in self._vocabularies:
            self._vocabularies[sample] = await learner.vocabulary(sample)
        former, self._samples[model] = self.vocabulary(model), sample
        if (learnt := self.vocabulary(model)) and not (former and former.tokens == learnt.tokens):
            self._log.info("special_tokens", upstream=self.upstream.name, model=model, count=len(learnt.tokens))

    async def _learn_fields(self, url: str) -> None:
        document = await self._client.fetch(self.upstream, url + "/openapi.json")
        with ShapeChecked():
            self._fields = await asyncio.to_thread(request_fields, document)


def request_fields(document: Json) -> RequestFields:
    fields = {}
    for route in APIS.keys() & document["paths"].keys():
        content = document["paths"][route].get("post", {}).get("requestBody", {}).get("content", {})
        for path, kind, default in _fields(content.get("application/json", {}).get("schema", {}), "", document, set()):
            fields[route, path, kind] = default
    return fields


def _fields(schema: Any, path: str, document: Json, seen: set[tuple[str, str]]) -> Iterator[tuple[str, Any, object]]:
    if type(schema) is not dict or path.count(".") > _MAX_DEPTH:
        return
    if (reference := schema.get("$ref")) and (reference, path) not in seen:
        seen.add((reference, path))
        yield from _fields(document["components"]["schemas"][reference.rpartition("/")[2]], path, document, seen)
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from _fields(option, path, document, seen)
    if "items" in schema:
        yield from _fields(schema["items"], path + "[]", document, seen)
    properties = schema.get("properties", {})
    # A schema that serves many types has no constant `type`, so its fields are not matched to any of those types.
    kind = properties.get("type", {}).get("const")
    for name, inner in properties.items():
        inner_path = f"{path}.{name}".removeprefix(".")
        yield inner_path, kind, inner.get("default") if type(inner) is dict else None
        yield from _fields(inner, inner_path, document, seen)
