"""The gateway's routes on vLLM's API server. They are under /v1, so that --api-key guards them."""

from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from kvfence_vllm.guard import OTHER_RELEASE, Guard

PROTOCOL = 1
_DETACHED = {
    "active": False,
    "erased": False,
    "reason": "it could not attach itself to this vLLM's engine core",
    "remedy": OTHER_RELEASE,
    "unfenced": {"grammars": OTHER_RELEASE, "unsalted requests": OTHER_RELEASE},
}


def add_routes(app: Any, call_each_rank: Callable[..., Awaitable[list[Any]]], media: Guard) -> None:
    """With data parallelism, each rank is a core with a pool of its own."""

    async def ask(method: str, *args: Any) -> list[Any]:
        try:
            return await call_each_rank(method, *args)
        except Exception as error:
            # A core that lacks the method sends back only its AttributeError's text. A dead engine stays an error.
            if isinstance(error, AttributeError) or method in str(error):
                return [_DETACHED]
            raise

    async def status(request: Request) -> JSONResponse:
        own = {"media": media.obstacle.remedy} if media.obstacle else {}
        ranks = [rank | {"unfenced": rank["unfenced"] | own} for rank in await ask("kvfence_status")]
        return JSONResponse({"protocol": PROTOCOL, "ranks": ranks})

    async def erase(request: Request) -> JSONResponse:
        return JSONResponse({"protocol": PROTOCOL, "ranks": await ask("kvfence_erase", request.path_params["name"])})

    async def announce(request: Request) -> JSONResponse:
        offers = (await request.json())["prefixes"].items()
        wanted = {name: {"salt": str(offer["salt"]), "error": offer.get("error")} for name, offer in offers}
        return JSONResponse({"protocol": PROTOCOL, "ranks": await ask("kvfence_announce", wanted)})

    async def reuse(request: Request) -> JSONResponse:
        call_ids = list(map(str, (await request.json())["calls"]))
        return JSONResponse({"protocol": PROTOCOL, "ranks": await ask("kvfence_reuse", call_ids)})

    app.add_route("/v1/kvfence/prefixes", announce, methods=["POST"])
    app.add_route("/v1/kvfence/reuse", reuse, methods=["POST"])
    app.add_route("/v1/kvfence/status", status, methods=["GET"])
    app.add_route("/v1/kvfence/partitions/{name}/erase", erase, methods=["POST"])
