"""What an upstream says of itself: its engine, its models and their special tokens, and the fields that it knows."""

import asyncio
import contextvars
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from kvfence.errors import UpstreamError
from kvfence.protocol.engines import AUTO, recognised
from kvfence.protocol.reading import UnknownField
from kvfence.sanitize.vocabulary import Vocabulary
from kvfence.telemetry.logs import Log
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.catalog import is_adapter, models_everywhere
from kvfence.upstream.client import ShapeChecked, UpstreamClient, suppress_lasting_errors
from kvfence.upstream.request_fields import RequestFields, request_fields
from kvfence.upstream.routing import Upstream
from kvfence.upstream.special_tokens import TokenLearner

INTERVAL_SECONDS = 60
RETRY_SECONDS = 5
RELIST_SECONDS = 1
"""How often an engine that has listed no models is asked again for a request's sake."""
FIRST_ROUND_SECONDS = 10
"""How long after the start a request may wait for it."""
ROUND_SECONDS = 120
MAX_MODELS = 64
_WHAT_IS_ASKED = ("url", "engine", "models", "aliases", "revision", "tokenizer", "tls")


class Survey:
    """None of it comes from any tenant's text."""

    def __init__(self, client: UpstreamClient, upstream: Upstream, log: Log, former: "Survey | None" = None) -> None:
        """Until the engine has answered, what a `former` survey knew of its kind and its adapters stands."""
        self.upstream: Upstream = replace(upstream, found_engine=former.upstream.found_engine) if former else upstream
        self.models: list[str] = []
        self._adapters: set[str] = former._adapters if former else set()
        self._client = client
        self._log = log
        self._fields: RequestFields = {}
        self._samples: dict[str, tuple[str, ...]] = {}
        self._vocabularies: dict[tuple[str, ...], Vocabulary | None] = {}
        """By sample, so that adapters share their base model's."""
        self._listing: asyncio.Task[UpstreamError | None] | None = None
        self._listed_at = 0.0
        self._is_recognised = upstream.policy.engine != AUTO
        self._ready = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._on_new_engine: Callable[[], None] = lambda: None

    def start(self, on_new_engine: Callable[[], None]) -> None:
        self._on_new_engine = on_new_engine
        self._task = start_supervised("Survey", self._run, self._log)
        asyncio.get_running_loop().call_later(FIRST_ROUND_SECONDS, self._ready.set)

    def stop(self) -> None:
        self._on_new_engine = lambda: None
        if self._task:
            self._task.cancel()
        self._ready.set()

    def follows(self, reloaded: Upstream) -> bool:
        """Takes a reloaded policy, unless that changes what is to be asked, or of whom."""
        asked = [(one.api_key, one.policy.model_dump(include=set(_WHAT_IS_ASKED))) for one in (self.upstream, reloaded)]
        if asked[0] == asked[1]:
            self.upstream = replace(reloaded, found_engine=self.upstream.found_engine)
        return asked[0] == asked[1]

    async def ready(self) -> None:
        await self._ready.wait()

    async def recognise(self) -> None:
        """Returns once the engine has said what it is. Raises if it is away."""
        if not self._is_recognised:
            await self._list()

    async def is_adapter(self, model: str) -> bool:
        if not self.upstream.engine.has_adapters and self._is_recognised:
            return model in self._adapters
        # A name that is not in the list may be an adapter that has just been loaded.
        if model not in self.models and (self.models or time.monotonic() - self._listed_at > RELIST_SECONDS):
            with suppress(UpstreamError):
                await self._list()
        # SGLang also takes an adapter as `base:adapter`.
        is_selected = model not in self.models and ":" in model and self.upstream.engine.has_adapters
        return model in self._adapters or is_selected

    def describes(self, route: str) -> bool:
        return (route, "cache_salt", None) in self._fields

    def vocabulary(self, model: str) -> Vocabulary | None:
        return self._vocabularies.get(self._samples.get(model, ()))

    def would_read(self, route: str, field: UnknownField) -> bool:
        """Whether the engine knows a field that kvfence does not, and its value is not the default."""
        path, kind = field.spot.pattern, field.kind if type(field.kind) is str else None
        if (route, path, kind) in self._fields:
            return self._fields[route, path, kind] != field.value
        return path in self.upstream.engine.own_fields.split()

    async def _run(self) -> None:
        try:
            # A provider's API has none of these routes.
            while not self.upstream.engine.paid:
                is_done = await self._round()
                self._ready.set()
                await asyncio.sleep(INTERVAL_SECONDS if is_done else RETRY_SECONDS)
        finally:
            self._ready.set()

    async def _round(self) -> bool:
        """Asks the first replica that answers."""
        with suppress(UpstreamError):
            await self._list()
            for url in () if self.upstream.engine.paid else self.upstream.policy.url:
                with suppress(UpstreamError, TimeoutError):
                    async with asyncio.timeout(ROUND_SECONDS):
                        await self._survey(url)
                    return True
        return False

    async def _list(self) -> None:
        """All who ask at once share one call."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.create_task(self._take_list(), context=contextvars.Context())
        if outage := await asyncio.shield(self._listing):
            raise UpstreamError(outage.status, outage.code, outage.message, is_outage=outage.is_outage)

    async def _take_list(self) -> UpstreamError | None:
        try:
            listed = await models_everywhere(self._client, self.upstream)
        except UpstreamError as error:
            return error
        self._listed_at, self._is_recognised = time.monotonic(), True
        if not listed:
            return None  # One failed listing does not make it another engine.
        self.models = list(dict.fromkeys(model["id"] for model in listed if self.upstream.serves(model["id"])))
        # An adapter that is missing may only be on a replica that is away, so it is not forgotten.
        self._adapters.difference_update(model["id"] for model in listed)
        self._adapters.update(model["id"] for model in listed if is_adapter(model))
        former, self.upstream = self.upstream, replace(self.upstream, found_engine=recognised(listed))
        if former.engine_name != self.upstream.engine_name:
            self._log.info("engine", upstream=former.name, engine=self.upstream.engine_name)
            self._on_new_engine()
        return None

    async def _survey(self, url: str) -> None:
        """Raises if the engine is away or busy. What was learnt before stands until something else is."""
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
        async with self._client.open(self.upstream, url + "/openapi.json") as reply:
            document = await reply.json()
        with ShapeChecked():
            self._fields = await asyncio.to_thread(request_fields, document)
