import signal
from pathlib import Path
from typing import Annotated

from kvfence.cli.arguments import PolicyFlag, setting_flag
from kvfence.cli.imports import hidden


def serve(
    policy: PolicyFlag = None,
    listen: Annotated[str | None, setting_flag("LISTEN", "127.0.0.1:8080", "Where to listen.", "HOST:PORT")] = None,
    admin_listen: Annotated[
        str | None, setting_flag("ADMIN_LISTEN", "off", "Where to serve metrics and the admin API.", "HOST:PORT")
    ] = None,
    tls_cert: Annotated[
        Path | None, setting_flag("TLS_CERT", "plain HTTP", "A PEM certificate chain, for both ports.")
    ] = None,
    tls_key: Annotated[Path | None, setting_flag("TLS_KEY", "none", "Its private key.")] = None,
    workers: Annotated[int | None, setting_flag("WORKERS", "1", "Processes; more than one needs Redis.")] = None,
    grace_seconds: Annotated[
        float | None, setting_flag("GRACE_SECONDS", "25", "How long requests may run on after SIGTERM.")
    ] = None,
    audit_log: Annotated[Path | None, setting_flag("AUDIT_LOG", "stdout", "A file for the audit record.")] = None,
    state_dir: Annotated[
        Path | None, setting_flag("STATE_DIR", ".kvfence", "Holds a secret and a database, if neither is set.")
    ] = None,
    max_body_bytes: Annotated[
        str | None, setting_flag("MAX_BODY_BYTES", "32MiB", "The largest request.", "SIZE")
    ] = None,
    max_memory: Annotated[str | None, setting_flag("MAX_MEMORY", "1GiB", "Each process's budget.", "SIZE")] = None,
    cors_origins: Annotated[
        str | None, setting_flag("CORS_ORIGINS", "none", "Where browsers may call from.", "ORIGINS")
    ] = None,
    trusted_proxies: Annotated[
        str | None, setting_flag("TRUSTED_PROXIES", "none", "Whose X-Forwarded-For is believed.", "NETWORKS")
    ] = None,
    oidc_issuer: Annotated[str | None, setting_flag("OIDC_ISSUER", "off", "The sign-on's provider.", "URL")] = None,
    oidc_client_id: Annotated[str | None, setting_flag("OIDC_CLIENT_ID", "none", "The console's id there.")] = None,
    oidc_groups_claim: Annotated[
        str | None, setting_flag("OIDC_GROUPS_CLAIM", "groups", "The claim that gives the role.")
    ] = None,
) -> None:
    """Run the gateway.

    Secrets have no flags: set KVFENCE_SECRET, KVFENCE_PREVIOUS_SECRET, KVFENCE_REDIS_URL, KVFENCE_DATABASE_URL,
    KVFENCE_ADMIN_KEY and KVFENCE_OIDC_CLIENT_SECRET, or the same names with _FILE.
    """
    # SIGHUP means reload, and must not end the process before the gateway has installed its handler.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from kvfence.cli.state import with_state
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
        state_dir=state_dir,
        max_body_bytes=max_body_bytes,
        max_memory=max_memory,
        cors_origins=cors_origins,
        trusted_proxies=trusted_proxies,
        oidc_issuer=oidc_issuer,
        oidc_client_id=oidc_client_id,
        oidc_groups_claim=oidc_groups_claim,
    )

    # These would hold 8 MB: for httpx's command line, structlog's colours, uvicorn's reloader and redis-py's metrics.
    with hidden("rich", "pygments", "watchfiles", "opentelemetry.sdk"):
        from kvfence import app
        from kvfence.server import workers as supervisor

    supervisor.run(with_state(settings, create=True), app.serve)
