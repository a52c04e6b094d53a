"""An upstream that gives an agent's conversation to the copying model, and all else to the simulated engine."""

import json

from starlette.requests import Request
from starlette.responses import JSONResponse

from kvfence.cli.demo.engine import SimulatedEngine
from tests.agents.copying import strings_in
from tests.agents.sample import TASK
from tests.support.upstream import stream


class CopyingUpstream:
    def __init__(self, agent, project):
        self._agent, self._project = agent, project
        self._engine = SimulatedEngine(any_model=True)
        self.received = []

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        raw = await request.body()
        body = json.loads(raw or "null")
        # The gateway's canary uses the agent's route too, but never mentions the task.
        scripted = scope["path"] == self._agent.route and any(TASK in text for text in strings_in(body))
        self.received.append(
            {"url": str(request.url), "headers": dict(request.headers), "body": body, "scripted": scripted}
        )
        unread = [{"type": "http.request", "body": raw}]

        async def receive_again():
            return unread.pop() if unread else await receive()

        await (self._reply(body) if scripted else self._engine)(scope, receive_again, send)

    def _reply(self, body):
        try:
            return stream(*self._agent.events(self._agent.model(body, self._project), body["model"]))
        except LookupError as error:
            # Agents retry a 500 for minutes, but stop at a 400 and print it.
            return JSONResponse({"error": {"type": "invalid_request_error", "message": repr(error)}}, 400)
