"""Each agent's setup, with the model that answers it and the API that the two speak."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tests.agents import copying, setups, streams
from tests.support.gateway import CHAT


@dataclass(frozen=True)
class Agent:
    setup: Callable
    model: Callable
    route: str
    events: Callable


AGENTS = {
    "codex": Agent(setups.codex, copying.codex, "/v1/responses", streams.responses),
    "claude": Agent(setups.claude, copying.claude, "/v1/messages", streams.messages),
    "opencode": Agent(setups.opencode, copying.opencode, CHAT, streams.chat),
    "aider-whole": Agent(partial(setups.aider, edit_format="whole"), copying.aider_whole, CHAT, streams.chat),
    "aider-diff": Agent(partial(setups.aider, edit_format="diff"), copying.aider_diff, CHAT, streams.chat),
}
