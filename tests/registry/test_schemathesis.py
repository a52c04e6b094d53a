import asyncio
import re
import subprocess
import sys
from pathlib import Path

from kvfence.server.listener import listening
from tests.support.admin import sign_up
from tests.support.gateway import ADMIN_KEY, ANY_PORT, key_of

# Half of the cases name a tenant that exists, so that they reach the database.
CONFIG = """
[dictionaries.tenants]
values = ["acme", "bolt", "a"]
[parameters]
"path.id" = { dictionary = "tenants", probability = 0.5 }
"""


async def test_generated_requests_find_no_server_error(gateway, stack, tmp_path):
    for name in ("acme", "bolt"):
        await sign_up(gateway, name)
    url = await stack.enter_async_context(listening(gateway.app.admin, ANY_PORT))
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json", "--seed", "1"]
    command += ["--checks", "not_a_server_error", "--max-examples", "15", "--phases", "coverage,fuzzing"]
    command += ["--suppress-health-check", "all", "--header", f"Authorization: Bearer {ADMIN_KEY}"]
    done = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert {200, 201, 400, 404} <= {event["status"] for event in gateway.audit("admin")}


async def test_no_tenants_credential_opens_any_admin_route(gateway):
    issued = (await sign_up(gateway, "acme"))["authorization"].split()[1]
    paths = (await gateway.admin("GET", "/openapi.json")).json()["paths"]
    routes = [
        (method, re.sub(r"{\w+}", "acme", path)) for path in paths for method in paths[path] if path != "/metrics"
    ]
    assert len(routes) >= 12
    for key in (issued, key_of("a"), ""):
        assert {(await gateway.admin(*route, key=key)).status_code for route in routes} == {401}
