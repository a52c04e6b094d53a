"""The entry point, which vLLM calls once in each of its processes. Only this file imports vLLM."""

import logging
from typing import Any

from kvfence_vllm.core import CorePlugin, sweep_regularly
from kvfence_vllm.media import salt_media_hashes
from kvfence_vllm.pool import LOGGER
from kvfence_vllm.support import why_unknown_version


def install() -> None:
    import vllm

    try:
        if reason := why_unknown_version(vllm.__version__):
            return logging.getLogger(LOGGER).warning("The kvfence plugin is off: %s.", reason)
        _install_in_core()
        _install_in_server()
    except Exception:
        logging.getLogger(LOGGER).exception("The kvfence plugin is off: it does not know this vLLM's internals.")


def _install_in_core() -> None:
    from vllm.v1.engine import EngineCoreRequestType
    from vllm.v1.engine.core import EngineCoreProc

    process_input_queue = EngineCoreProc._process_input_queue

    # vLLM loads plugins from within the core's constructor, so the first pass of its loop is the first chance.
    def attach_and_process(core: Any) -> None:
        core._process_input_queue = lambda: process_input_queue(core)
        try:
            plugin = CorePlugin(core)
            sweep_regularly(core, plugin, EngineCoreRequestType.WAKEUP)
            core.kvfence_status, core.kvfence_erase = plugin.status, plugin.erase
        except Exception:
            logging.getLogger(LOGGER).exception("The kvfence plugin is off: it does not know this engine's internals.")
        process_input_queue(core)

    EngineCoreProc._process_input_queue = attach_and_process


def _install_in_server() -> None:
    from vllm.entrypoints.launchers import app as launcher
    from vllm.renderers.base import BaseRenderer

    from kvfence_vllm.routes import add_routes

    register_routers = launcher.register_api_routers

    def register_ours_too(args: Any, app: Any, *rest: Any, **options: Any) -> None:
        register_routers(args, app, *rest, **options)
        add_routes(app)

    # The gateway takes an answer on these routes to mean that media are salted, so that comes first.
    salt_media_hashes(BaseRenderer)
    launcher.register_api_routers = register_ours_too
