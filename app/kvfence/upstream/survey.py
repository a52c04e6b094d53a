"""What an upstream says of itself: its models, their special tokens, and the request fields that it knows."""

import asyncio
import contextvars
from contextlib import suppress

from kvfence.errors import UpstreamError
from kvfence.protocol.reading import UnknownField
from kvfence.sanitize.vocabulary import Vocabulary
from kvfence.telemetry.logs import Log
from kvfence.upstream.catalog import models_at
from kvfence.upstream.client import ShapeChecked, UpstreamClient, suppress_lasting_errors
from kvfence.upstream.request_fields import RequestFields, request_fields
from kvfence.upstream.routing import Upstream
from kvfence.upstream.special_tokens import TokenLearner

INTERVAL_SECONDS = 60
RETRY_SECONDS = 5
FIRST_ROUND_SECONDS = 10
"""How long after the start a request may wait for it."""
ROUND_SECONDS = 120
MAX_MODELS = 64
_WHAT_IS_ASKED = ("url", "engine", "models", "aliases", "revision", "tokenizer", "tls")


class Survey:
    """It runs on a timer, so no tenant can make it call the engine or decide what it holds."""

    def __init__(self, client: UpstreamClient, upstream: Upstream, log: Log) -> None:
        self.upstream = upstream
        self.models: list[str] = []
        self._client = client
        self._log = log
        self._fields: RequestFields = {}
        self._samples: dict[str, tuple[str, ...]] = {}
        self._vocabularies: dict[tuple[str, ...], Vocabulary | None] = {}
        """By sample, so that adapters share their base model's."""
        self._ready = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())
        asyncio.get_running_loop().call_later(FIRST_ROUND_SECONDS, self._ready.set)

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._ready.set()

    def holds_for(self, reloaded: Upstream) -> bool:
        asked = [(one.api_key, one.policy.model_dump(include=set(_WHAT_IS_ASKED))) for one in (self.upstream, reloaded)]
        return asked[0] == asked[1]

    async def ready(self) -> None:
        await self._ready.wait()

    def vocabulary(self, model: str) -> Vocabulary | None:
        return self._vocabularies.get(self._samples.get(model, ()))

    def would_read(self, route: str, field: UnknownField) -> bool:
        """Whether the engine knows a field that kvfence does not, and its value is not the default."""
        path, kind = field.spot.pattern, field.kind if type(field.kind) is str else None
        if (route, path, kind) in self._fields:
            return self._fields[route, path, kind] != field.value
        return path in self.upstream.engine.own_fields.split()

    async def _run(self) -> None:
        # A provider's API has none of these routes.
        while not self.upstream.engine.paid:
            is_done = await self._round()
            self._ready.set()
            await asyncio.sleep(INTERVAL_SECONDS if is_done else RETRY_SECONDS)
        self._ready.set()

    async def _round(self) -> bool:
        """Asks the first replica that answers."""
        for url in self.upstream.policy.url:
            with suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(ROUND_SECONDS):
                    await self._survey(url)
                return True
        return False

    async def _survey(self, url: str) -> None:
        """Raises if the engine is away or busy. What was learnt before stands until something else is."""
        with suppress_lasting_errors():
            listed = [model["id"] for model in await models_at(self._client, self.upstream, url)]
            self.models = [name for name in listed if self.upstream.serves(name)]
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
