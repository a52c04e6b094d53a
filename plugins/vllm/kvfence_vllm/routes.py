"""The gateway's two routes on vLLM's API server. They are under /v1, so that --api-key guards them."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

PROTOCOL = 1


def add_routes(app: Any) -> None:
    app.add_route("/v1/kvfence/status", status, methods=["GET"])
    app.add_route("/v1/kvfence/partitions/{partition}/erase", erase, methods=["POST"])


async def status(request: Request) -> JSONResponse:
    return await _ask_each_rank(request, "kvfence_status")


async def erase(request: Request) -> JSONResponse:
    return await _ask_each_rank(request, "kvfence_erase", request.path_params["partition"])


async def _ask_each_rank(request: Request, method: str, *args: str) -> JSONResponse:
    """With data parallelism, each rank is a core with a pool of its own."""
    ranks = await request.app.state.engine_client.engine_core.call_utility_all_async(method, *args)
    return JSONResponse({"protocol": PROTOCOL, "ranks": ranks})
