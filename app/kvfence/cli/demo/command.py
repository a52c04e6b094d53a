from contextlib import suppress
from typing import Annotated

import typer


def demo(
    upstream: Annotated[
        str | None, typer.Option(metavar="URL", help="An inference server. Without it, one is simulated.")
    ] = None,
    engine: Annotated[
        str, typer.Option(help="The kind of server that the upstream is, such as sglang or llamacpp.")
    ] = "auto",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1; 0 picks a free one.")] = 8080,
    probe: Annotated[bool, typer.Option(help="Open with a probe of the bare engine, and of the gateway.")] = True,
) -> None:
    """Serve two throwaway tenants, and print their keys, requests to try and a link to the console."""
    # Imported here, so that the other commands start without the server's libraries.
    import asyncio

    from kvfence.cli.demo.gateway import demo_gateway
    from kvfence.server.listener import run_until_signal

    async def serve() -> None:
        async with demo_gateway(upstream, engine, port, probe=probe) as tour:
            print(tour, flush=True)
            await asyncio.Future()

    async def serve_until(stop: asyncio.Event) -> None:
        # Stopping cancels the task, so that Ctrl-C also ends a probe that is under way.
        serving, stopping = asyncio.create_task(serve()), asyncio.create_task(stop.wait())
        stopping.add_done_callback(lambda _: serving.cancel())
        with suppress(asyncio.CancelledError):
            await serving

    run_until_signal(serve_until)
