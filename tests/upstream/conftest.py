import asyncio

import uvloop


def pytest_asyncio_loop_factories(item):
    """The transport is tested on both loops, which differ in how they close a connection that has bytes queued."""
    loops = {"asyncio": asyncio.new_event_loop}
    return loops | {"uvloop": uvloop.new_event_loop} if item.path.name == "test_transport.py" else loops
