"""`kvfence demo`."""

import asyncio
from typing import Annotated

import typer


def demo(
    upstream: Annotated[
        str | None, typer.Option(metavar="URL", help="An inference server. Without it, one is simulated.")
    ] = None,
    engine: Annotated[str, typer.Option(help="The kind of server that the upstream is.")] = "vllm",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1; 0 picks a free one.")] = 8080,
) -> None:
    """Serve two throwaway tenants, and print their keys and requests to try."""
    # Imported here, so that the other commands start without the server's libraries.
    from kvfence.demo.gateway import demo_gateway
    from kvfence.http.listener import run_until_signal

    async def serve(stop: asyncio.Event) -> None:
        async with demo_gateway(upstream, engine, port) as tour:
            print(tour, flush=True)
            await stop.wait()

    run_until_signal(serve)
