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
    admin_listen: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="Where to serve metrics and the admin API.",
            show_default="KVFENCE_ADMIN_LISTEN, or off",
        ),
    ] = None,
    tls_cert: Annotated[
        Path | None,
        Option(help="A PEM certificate chain, for both ports.", show_default="KVFENCE_TLS_CERT, or plain HTTP"),
    ] = None,
    tls_key: Annotated[Path | None, Option(help="Its private key.", show_default="KVFENCE_TLS_KEY")] = None,
    workers: Annotated[
        int | None, Option(help="Processes; more than one needs Redis.", show_default="KVFENCE_WORKERS, or 1")
    ] = None,
    grace_seconds: Annotated[
        float | None,
        Option(help="How long requests may run on after SIGTERM.", show_default="KVFENCE_GRACE_SECONDS, or 25"),
    ] = None,
    audit_log: Annotated[
        Path | None, Option(help="A file for the audit record.", show_default="KVFENCE_AUDIT_LOG, or stdout")
    ] = None,
    max_body_bytes: Annotated[
        str | None, Option(metavar="SIZE", help="The largest request.", show_default="KVFENCE_MAX_BODY_BYTES, or 32MiB")
    ] = None,
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Each process's budget.", show_default="KVFENCE_MAX_MEMORY, or 1GiB")
    ] = None,
    cors_origins: Annotated[
        str | None,
        Option(metavar="ORIGINS", help="Where browsers may call from.", show_default="KVFENCE_CORS_ORIGINS, or none"),
    ] = None,
    trusted_proxies: Annotated[
        str | None,
        Option(
            metavar="NETWORKS",
            help="Whose X-Forwarded-For is believed.",
            show_default="KVFENCE_TRUSTED_PROXIES, or none",
        ),
    ] = None,
) -> None:
    """Run the gateway.

    Secrets have no flags: set KVFENCE_SECRET, KVFENCE_REDIS_URL and KVFENCE_ADMIN_KEY, or the same names with _FILE.
    """
    # SIGHUP means reload, and must not end the process before the gateway has installed its handler.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from kvfence.settings import load_settings

    settings = load_settings(
        policy=policy,
        listen=listen,
        admin_listen=admin_listen,
        tls_cert=tls_cert,
        tls_key=tls_key,
        workers=workers,
        grace_seconds=grace_seconds,
        audit_log=audit_log,
        max_body_bytes=max_body_bytes,
        max_memory=max_memory,
        cors_origins=cors_origins,
        trusted_proxies=trusted_proxies,
    )

    from kvfence import app
    from kvfence.server import workers as supervisor

    supervisor.run(settings, app.serve)
