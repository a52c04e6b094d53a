"""Where a question's vector comes from: a model in this process, or an upstream."""

import base64
from dataclasses import dataclass
from functools import partial

import numpy
import orjson

from kvfence.apis.call import parse_call
from kvfence.apis.content import Json
from kvfence.apis.registry import APIS
from kvfence.sanitize.vocabulary import estimate_tokens
from kvfence.semantic.index import Vector
from kvfence.semantic.meaning.local import LocalEmbedder
from kvfence.upstream.attempt import Attempt
from kvfence.upstream.client import ShapeChecked
from kvfence.upstream.isolation import OutboundRequest, isolate
from kvfence.upstream.pool import TakeSlot, UpstreamPool
from kvfence.upstream.routing import Upstream

_EMBEDDINGS = APIS["/v1/embeddings"]
MAX_REMOTE_CHARS = 1000
"""Some servers cut a longer input short without saying so."""


@dataclass(frozen=True)
class RemoteEmbedder:
    upstream: Upstream
    model: str

    @property
    def identity(self) -> bytes:
        return repr((*self.upstream.identity, self.model)).encode()

    async def embed(self, pool: UpstreamPool, take_slot: TakeSlot, question: str, salt: str) -> Vector | None:
        if len(question) > MAX_REMOTE_CHARS:
            return None
        call = parse_call(_EMBEDDINGS, orjson.dumps({"model": self.model, "input": question}))
        outbound = OutboundRequest(call, [0], "", salt)
        async with take_slot(self.upstream, estimate_tokens([question])):
            answer = await pool.call(self.upstream, outbound, partial(_ask, outbound))
        with ShapeChecked():
            found = answer["data"][0]["embedding"]
            vector = (
                numpy.frombuffer(base64.b64decode(found), "<f4") if type(found) is str else numpy.array(found, "f4")
            )
            length = float(numpy.linalg.norm(vector))
            if vector.ndim != 1 or not 0 < length < float("inf"):
                raise ValueError("not a vector")
            unit: Vector = vector / numpy.float32(length)
            return unit


async def _ask(outbound: OutboundRequest, attempt: Attempt) -> Json:
    async with attempt.open(await isolate(attempt, outbound)) as reply:
        return await reply.json()


Embedder = LocalEmbedder | RemoteEmbedder
