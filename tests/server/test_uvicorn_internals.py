"""What `server/listener.py` and `server/protocol.py` rely on. Adapt those before moving uvicorn's bound."""

import inspect

import pytest
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

METHODS = {
    uvicorn.Server: {"capture_signals": "", "on_tick": "counter", "serve": "sockets", "shutdown": "sockets"},
    FlowControl: {"pause_reading": "", "resume_reading": ""},
    HttpToolsProtocol: {
        "__init__": "config server_state app_state _loop",
        "connection_made": "transport",
        "connection_lost": "exc",
        "data_received": "data",
        **dict.fromkeys(("on_headers_complete", "on_message_complete", "on_response_complete"), ""),
        **dict.fromkeys(("shutdown", "pause_writing", "resume_writing"), ""),
    },
}
ATTRIBUTES = {
    uvicorn.Server: "config server_state should_exit",
    uvicorn.server.ServerState: "connections tasks",
    FlowControl: "read_paused write_paused",
    HttpToolsProtocol: "cycle expect_100_continue flow headers loop parser scheme scope transport",
    RequestResponseCycle: "body disconnected keep_alive message_event response_complete response_started transport",
}


@pytest.mark.parametrize("owner", METHODS, ids=lambda owner: owner.__name__)
def test_the_methods_that_are_overridden_or_called_keep_their_parameters(owner):
    found = {name: " ".join(list(inspect.signature(getattr(owner, name)).parameters)[1:]) for name in METHODS[owner]}
    assert found == METHODS[owner], f"uvicorn {uvicorn.__version__} has changed {owner.__name__}"


@pytest.mark.parametrize("owner", ATTRIBUTES, ids=lambda owner: owner.__name__)
def test_the_attributes_that_are_used_are_still_set(owner):
    missing = set(ATTRIBUTES[owner].split()) - set(owner.__init__.__code__.co_names)
    assert not missing, f"uvicorn {uvicorn.__version__} no longer sets these on {owner.__name__}"
