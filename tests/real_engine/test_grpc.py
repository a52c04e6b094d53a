import asyncio
import json
import os
import shutil

import pytest

from tests.support.gateway import key_of
from tests.support.grpc_example import block, running_example

pytestmark = pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on the PATH")


async def test_through_the_documented_example_only_a_tenants_own_prefix_is_reused(tmp_path, vllm_url, model, long_text):
    variables = {**os.environ, "MODEL": model, "PROMPT": " ".join(long_text.split()[:300])}

    async def cached_tokens(address, tenant):
        command = block("sh", "grpcurl").replace("127.0.0.1:50051", address)
        grpcurl = await asyncio.create_subprocess_shell(
            command, cwd=tmp_path, env={**variables, "KEY": key_of(tenant)}, stdout=asyncio.subprocess.PIPE
        )
        output, _ = await grpcurl.communicate()
        assert grpcurl.returncode == 0
        return json.loads(output)["cachedTokens"]

    async with running_example(tmp_path, vllm_url) as address:
        first, again, other = [await cached_tokens(address, tenant) for tenant in "aab"]
    print(f"cached tokens: first {first}, again {again}, other tenant {other}")
    assert (first, other) == (0, 0)
    assert again >= 256
