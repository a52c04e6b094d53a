"""Stands in for an engine on loopback, and picks a client's main request from among those that it sends."""

import asyncio
from contextlib import suppress
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send
from typer import echo

from kvfence.apis.base import Api
from kvfence.apis.bodies import body_cost, load_part, split_body
from kvfence.apis.content import Json
from kvfence.apis.jsontext import dump
from kvfence.apis.registry import APIS
from kvfence.cli.capture.opening import USER_TEXT, Opening, opening_of, strings_in
from kvfence.cli.demo.engine import SimulatedEngine
from kvfence.cli.tables import printable
from kvfence.errors import ConfigError, RequestError
from kvfence.resources.timeout import wait_at_most
from kvfence.server.compression import expanded
from kvfence.server.listener import listening, run_until_signal
from kvfence.settings import Address

MAX_BODY_BYTES = 8 * 2**20
# A client's side requests, such as one for a title, have no tools, and may come well ahead of its main one.
SETTLE_SECONDS, SETTLE_SECONDS_WITHOUT_TOOLS = 2, 15
_SHOWN_CHARS = 200
_HOW_TO_POINT = """\
Listening on {url} for up to {wait} s, for a request of up to {size} MiB. Give your client any key, the name of the
model that your tenants use, and one of these, and then ask it anything:

  OPENAI_BASE_URL={url}/v1
  ANTHROPIC_BASE_URL={url}

Codex and opencode take the first as the base URL in their settings, and aider as OPENAI_API_BASE.
"""


class Recorder:
    """An ASGI app that keeps the longest opening that it is sent. The simulated engine writes its answers."""

    def __init__(self, model: str | None, settle: float | None) -> None:
        self.opening: Opening | None = None
        self.fault: RequestError | None = None
        self._done = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._model = model
        self._settle = settle
        self._engine = SimulatedEngine(any_model=True)
        self._engine.model = model or self._engine.model

    async def listen(self, port: int, wait: int, stop: asyncio.Event) -> None:
        self._done = stop
        async with listening(self, Address("127.0.0.1", port)) as url:
            echo(_HOW_TO_POINT.format(url=url, wait=wait, size=MAX_BODY_BYTES >> 20), err=True)
            await wait_at_most(wait, stop)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, api = Request(scope, receive), APIS.get(scope["path"])
        if request.headers.get("origin", "").startswith(("http", "null")):
            # Any page that is open in the operator's browser can post to loopback.
            _say("Refused a request from a web page.")
            await Response(status_code=403)(scope, receive, send)
        elif request.method != "POST":
            await (Response() if request.method == "HEAD" else self._engine)(scope, receive, send)
        elif api is None:
            _say(f"Passed over a request to {scope['path']}, which is no route. Check the client's base URL.")
            await Response(status_code=404)(scope, receive, send)
        else:
            with suppress(ClientDisconnect):
                await self._serve(api, request, receive, send)

    async def _serve(self, api: Api, request: Request, receive: Receive, send: Send) -> None:
        try:
            body = await _read(request)
            if api.generates:
                self._consider(api, body)
        except RequestError as error:
            # To go on would be to record a side request in place of this one.
            if api.generates:
                self.fault = error
                self._done.set()
            return await JSONResponse(api.error_body(error), error.status)(request.scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": dump(_stand_in(api, body))}]

        async def receive_stand_in() -> Message:
            return unread.pop() if unread else await receive()

        await self._engine(request.scope, receive_stand_in, send)

    def _consider(self, api: Api, body: Json) -> None:
        what = f"a request to {api.route} for {body.get('model')}"
        if self._model and body.get("model") != self._model:
            return _say(f"Passed over {what}: it is for another model.")
        if _is_warm_up(api, body):
            return _say(f"Passed over {what}: it is a warm-up, or asks for only one token.")
        if (opening := opening_of(api, body)) is None:
            return _say(f"Passed over {what}: it has no system text and no tools.")
        if self.opening and (opening.has_tools, opening.size) <= (self.opening.has_tools, self.opening.size):
            return _say(f"Passed over {what}: an earlier one has more to share.")
        usual = SETTLE_SECONDS if opening.has_tools else SETTLE_SECONDS_WITHOUT_TOOLS
        settle = usual if self._settle is None else self._settle
        self.opening = opening
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(settle, self._done.set)
        return _say(f"Took {what} ({opening.size:,} bytes). Waiting {settle} s for a longer one, or for Ctrl-C.")


def record(recorder: Recorder, port: int, wait: int) -> Opening:
    run_until_signal(partial(recorder.listen, port, wait))
    if recorder.fault:
        raise ConfigError(f"The request was refused, and nothing was written. {printable(recorder.fault.message)}")
    if not recorder.opening:
        raise ConfigError("No request with system text or tools came. Check the client's base URL, or raise --wait.")
    return recorder.opening


async def _read(request: Request) -> Json:
    sent = bytearray()
    async for chunk in request.stream():
        sent += chunk
        if len(sent) > MAX_BODY_BYTES:
            raise RequestError(413, "body_too_large", f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less.")
    encoding = request.headers.get("content-encoding", "").strip().lower()
    raw = bytes(sent) if encoding in ("", "identity") else expanded(bytes(sent), encoding, MAX_BODY_BYTES)
    body_cost(raw)  # Raises for too many values.
    body: Json = load_part(dump(split_body(raw)), depth=0)
    return body


def _is_warm_up(api: Api, body: Json) -> bool:
    if not api.itemised:
        return False
    limits = [body.get(name) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens")]
    turns = body.get(api.itemised[0])
    said = [text for _, text in strings_in(turns[-1:] if type(turns) is list else turns)]
    return 0 in limits or 1 in limits or "Warmup" in said


def _stand_in(api: Api, body: Json) -> Json:
    """Returns a request whose answer has the form that the client expects, and ends by itself."""
    if not api.generates:
        return body
    question = {name: value for name, value in api.smallest_request(USER_TEXT).items() if not name.startswith("max_")}
    return question | {name: body[name] for name in ("model", "stream", "stream_options") if name in body}


def _say(news: str) -> None:
    echo(printable(news[:_SHOWN_CHARS]), err=True)
