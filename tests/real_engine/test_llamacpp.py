"""Runs where `llama-server` is on the PATH, with a tiny random model made here."""

import shutil
import socket
import subprocess

import gguf
import httpx
import numpy
import pytest

from tests.support.gateway import chat, eventually

WIDTH, HIDDEN = 64, 128
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def write_model(path):
    tokens = ["<unk>", "<s>", "</s>", *[f"<0x{byte:02X}>" for byte in range(256)], "▁"]
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256, gguf.TokenType.NORMAL]
    writer = gguf.GGUFWriter(path, "llama")
    settings = {"context_length": 8192, "embedding_length": WIDTH, "feed_forward_length": HIDDEN, "block_count": 1}
    settings |= {"head_count": 2, "layer_norm_rms_eps": 1e-5, "chat_template": CHATML, "tokenizer_model": "llama"}
    settings |= {"token_list": tokens, "token_types": kinds, "token_scores": [0.0] * len(tokens)}
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    shapes = {"token_embd": (len(tokens), WIDTH), "output_norm": (WIDTH,), "output": (len(tokens), WIDTH)}
    shapes |= {f"blk.0.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    shapes |= {"blk.0.attn_norm": (WIDTH,), "blk.0.ffn_norm": (WIDTH,), "blk.0.ffn_down": (WIDTH, HIDDEN)}
    shapes |= {"blk.0.ffn_gate": (HIDDEN, WIDTH), "blk.0.ffn_up": (HIDDEN, WIDTH)}
    for name, shape in shapes.items():
        weights = numpy.random.default_rng(0).normal(size=shape).astype("float32")
        if name == "output":
            weights[3 + 128 :] = 0  # so that it says only ASCII
        writer.add_tensor(f"{name}.weight", weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
async def llama(tmp_path):
    server = shutil.which("llama-server") or pytest.skip("llama-server is not on the PATH")
    write_model(tmp_path / "tiny.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [server, "-m", tmp_path / "tiny.gguf", "--alias", "m", "--port", str(port), "--threads", "1"]
    process = subprocess.Popen(command)  # noqa: ASYNC220

    async def is_up():
        assert process.poll() is None
        try:
            return (await engine.get("/health")).is_success
        except httpx.TransportError:
            return False

    try:
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as engine:
            await eventually(is_up, 60)
            yield engine
    finally:
        process.kill()
        process.wait()


def reused(reply):
    return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(("engine", "own_reuse", "header"), [("llamacpp", False, 0), ("generic", True, 32)])
async def test_the_second_tenant_reuses_none_of_the_first_ones_prompt(
    start, llama, long_text, engine, own_reuse, header
):
    def body(question):
        return chat(long_text[:1500] + question, max_tokens=1, temperature=0)

    direct = [reused(await llama.post("/v1/chat/completions", json=body(question))) for question in "12"]
    main = {"url": str(llama.base_url), "engine": engine, "canary": {"require_verified": True}}
    gateway = await start(main=main, cache={"ttl_seconds": 10**8})
    _, own, other = [reused(await gateway.post(body(str(n)), tenant)) for n, tenant in enumerate("aab")]
    print(engine, "direct:", direct[1], "own:", own, "other:", other)
    assert direct[1] > 1000
    assert (own > 1000, other <= header) == (own_reuse, True)


async def test_taken_for_vllm_it_is_caught_leaking(start, llama):
    gateway = await start(main={"url": str(llama.base_url), "engine": "vllm", "canary": True})
    assert (await gateway.post()).json()["error"]["code"] == "upstream_leaking"
