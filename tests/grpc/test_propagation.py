import json

import grpc
import pytest

from kvfence.grpc import TenantClientInterceptor, async_client_interceptors
from tests.grpc.services import stubs
from tests.support.gateway import chat, key_of
from tests.support.upstream import JSONResponse, completion

flavours = pytest.mark.parametrize("flavour", ["threaded", "aio"])


@pytest.fixture
def stub_for(stack):
    async def stub_for(flavour, served):
        if flavour == "threaded":
            channel = stack.enter_context(grpc.insecure_channel(served.address))
            return stubs.EchoStub(grpc.intercept_channel(channel, TenantClientInterceptor("back")))
        channel = grpc.aio.insecure_channel(served.address, interceptors=async_client_interceptors("back"))
        return stubs.EchoStub(await stack.enter_async_context(channel))

    return stub_for


@flavours
async def test_from_the_gateway_through_an_http_upstream_to_two_services(start, upstream, serve, stub_for, flavour):
    gateway = await start(main={"assert_tenant": True})
    trust = {"jwt": [{"issuer": "kvfence", "audience": "main", "jwks_url": gateway.url + "/.well-known/jwks.json"}]}
    trust["tenants"] = {"a": {}, "b": {}}
    back = await serve(flavour, trust, tenants="")
    front = await serve(flavour, trust, tenants="", following=await stub_for(flavour, back))

    async def asking_the_services(scope, receive, send):
        reply = await front.call(
            metadata=[("authorization", "Bearer " + upstream.received[-1].headers["x-kvfence-assertion"])]
        )
        await JSONResponse(completion(f"{reply.tenant} {reply.user} {reply.request_id}"))(scope, receive, send)

    upstream.will(asking_the_services, asking_the_services)
    for count, tenant in enumerate("ab", start=1):
        reply = await gateway.post(chat(user="ann"), tenant)
        request_id = reply.headers["x-request-id"]
        assert reply.json()["choices"][0]["message"]["content"] == f"{tenant} ann {request_id}"
        assert [(await one.audit(count))[-1]["client_request_id"] for one in (front, back)] == [request_id] * 2
    assert "kvf_key" not in str([front.servicer.credentials, back.servicer.credentials])


@flavours
async def test_a_service_that_is_the_first_hop_signs_and_keeps_the_key(serve, stub_for, flavour, tmp_path):
    front = await serve(flavour, issuer="front")
    (tmp_path / "front.json").write_text(json.dumps(front.interceptor.jwks()))
    trust = {"jwt": [{"issuer": "front", "audience": "back", "jwks_file": str(tmp_path / "front.json")}]}
    back = await serve(flavour, {**trust, "tenants": {"a": {}}}, tenants="")
    front.servicer.following = await stub_for(flavour, back)
    reply = await front.call()
    assert (reply.tenant, reply.request_id) == ("a", (await front.audit(1))[0]["request_id"])
    assert key_of("a") not in str(back.servicer.credentials)
