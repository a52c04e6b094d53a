"""The admin port."""

import asyncio

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from kvfence.http.framework import bare_app
from kvfence.pipeline.vitals import Vitals
from kvfence.telemetry.metrics import Metrics


def admin_routes(metrics: Metrics, vitals: Vitals) -> FastAPI:
    app = bare_app("kvfence admin")

    @app.get("/metrics", summary="Prometheus metrics", response_class=Response)
    async def scrape() -> Response:
        vitals.sample()
        return Response(await asyncio.to_thread(metrics.render), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app
