"""Reads a request's body within its limits of size, time and memory."""

import time
from contextlib import closing

from starlette.types import Receive

from kvfence.errors import RequestError
from kvfence.http.line import ClientLeftError
from kvfence.patience import Patience
from kvfence.pipeline.exchange import Exchange
from kvfence.protocol.bodies import BODY_COPIES
from kvfence.tenancy.memory import Reservation

PAUSE_SECONDS = 10
MIN_BYTES_PER_SECOND = 16 * 2**10


class AsgiBody:
    def __init__(self, receive: Receive, exchange: Exchange, limit: int) -> None:
        """Raises for a body that its head alone rules out."""
        headers = exchange.headers
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise RequestError(415, "unsupported_encoding", "A compressed body is not accepted. Send it uncompressed.")
        declared = float(headers.get("content-length", 0))
        if declared > limit:
            raise _too_large(limit)
        self.size = None if "transfer-encoding" in headers else int(declared)
        self._receive = receive
        self._measures = exchange.record.measures
        self._limit = limit

    async def read(self, memory: Reservation) -> bytearray:
        await memory.hold("body", BODY_COPIES * (self.size or 0))
        try:
            with closing(Patience()) as patience:
                body = await self._read_chunks(memory, patience)
        except TimeoutError:
            raise _too_slow() from None
        self._measures.elsewhere += time.perf_counter() - self._measures.started
        return body

    async def _read_chunks(self, memory: Reservation, patience: Patience) -> bytearray:
        body, waited = bytearray(), 0.0
        while True:
            asked = time.monotonic()
            with patience.within(PAUSE_SECONDS - max(waited - len(body) / MIN_BYTES_PER_SECOND, 0)):
                message = await self._receive()
            waited += time.monotonic() - asked
            if message["type"] == "http.disconnect":
                raise ClientLeftError
            body += message["body"]
            if len(body) > self._limit:
                raise _too_large(self._limit)
            if not message.get("more_body"):
                return body
            if self.size is None:
                await memory.hold("body", BODY_COPIES * len(body))


def _too_large(limit: int) -> RequestError:
    return RequestError(413, "body_too_large", f"The body is larger than the limit of {limit} bytes. Send less.")


def _too_slow() -> RequestError:
    pace = f"{MIN_BYTES_PER_SECOND} bytes a second, with no pause over {PAUSE_SECONDS} s"
    message = f"The body arrived too slowly. Send at least {pace}."
    return RequestError(408, "body_too_slow", message, headers={"connection": "close"})
