"""`kvfence serve`."""

import signal
from pathlib import Path
from typing import Annotated

from typer import Option


def serve(
    policy: Annotated[
        Path | None, Option(help="A YAML file, or a folder of them.", show_default="KVFENCE_POLICY, or policies")
    ] = None,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Where to listen.", show_default="KVFENCE_LISTEN, or 127.0.0.1:8080"),
    ] = None,
    audit_log: Annotated[
        Path | None, Option(help="A file for the audit record.", show_default="KVFENCE_AUDIT_LOG, or stdout")
    ] = None,
    max_body_bytes: Annotated[
        str | None, Option(metavar="SIZE", help="The largest request.", show_default="KVFENCE_MAX_BODY_BYTES, or 32MiB")
    ] = None,
) -> None:
    """Run the gateway.

    Secrets have no flags: set KVFENCE_SECRET and KVFENCE_REDIS_URL, or the same names with _FILE.
    """
    # Until the gateway is up to handle it, a request to reload must not end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from kvfence.settings import load_settings

    settings = load_settings(policy=policy, listen=listen, audit_log=audit_log, max_body_bytes=max_body_bytes)

    from kvfence.server import run

    run(settings)
