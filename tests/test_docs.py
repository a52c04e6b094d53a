"""The docs' examples run as they are printed, and what the docs point at exists."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote

import httpx
import pytest
import typer.main
import yaml

from kvfence.cli.demo.engine import SimulatedEngine
from kvfence.cli.main import build_app
from kvfence.policy.loader import load_policy
from kvfence.server.listener import listening
from kvfence.settings import Settings
from tests.cli.demo.visitor import MISS_HIT_MISS, cache_statuses, running_demo
from tests.support.gateway import ANY_PORT, MISS, base_policy, eventually, key_of, write_policy
from tests.support.patience import patient

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(language, page=None):
    texts = [PAGES[page]] if page else PAGES.values()
    return [code for text in texts for named, code in FENCED.findall(text) if named == language]


def example(page, holding, language="sh"):
    return next(code for code in blocks(language, page) if holding in code)


def environment(**variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {"PATH": path, "PYTHONPATH": os.environ.get("PYTHONPATH", ""), **variables}


class Shell:
    """One terminal. What is pasted into it keeps its variables and its background jobs."""

    def __init__(self, process, log):
        self._process, self._log = process, log

    async def paste(self, commands):
        self._process.stdin.write(f"{commands}\nprintf '\\0'\n".encode())
        try:
            return (await self._process.stdout.readuntil(b"\0"))[:-1].decode()
        except asyncio.IncompleteReadError as ended:
            pytest.fail(f"A command failed:\n{ended.partial.decode()}{self._log.read_text()}")

    async def address(self, name="url"):
        """Of the gateway in the background, once it listens."""
        found = await eventually(
            lambda: re.search(rf'"{name}": ?"http://([^"]+)".*"listening"', self._log.read_text()), 60
        )
        return found[1]


@pytest.fixture
async def shell(tmp_path):
    log, pipes = tmp_path / "stderr", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with log.open("wb") as stderr:
        process = await asyncio.create_subprocess_exec(
            "sh", "-e", cwd=tmp_path, env=environment(), stderr=stderr, start_new_session=True, **pipes
        )
    yield Shell(process, log)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    await process.communicate()


@pytest.fixture
async def engine_url():
    async with listening(SimulatedEngine(any_model=True), ANY_PORT, grace_seconds=1) as url:
        yield url


def test_the_readmes_requests_print_what_it_shows():
    with running_demo("--no-probe") as demo:
        export, address = (
            re.search(r"(?m)^export .*", demo.tour)[0],
            re.search(r"127\.0\.0\.1:\d+(?=/v1/)", demo.tour)[0],
        )
        commands = example("README.md", "curl").replace("127.0.0.1:8080", address)
        printed = subprocess.check_output(["sh", "-ec", f"{export}\n{commands}"], env=environment(), text=True)
    assert printed == example("README.md", "cache-status", "text")


async def test_the_readmes_commands_put_two_tenants_in_front_of_an_engine(shell, engine_url):
    commands = example("README.md", "kvfence init").replace("http://127.0.0.1:8000", engine_url)
    *setup, serve = [line for line in commands.splitlines() if line.startswith("kvfence")]
    key_a, key_b = (await shell.paste("\n".join(setup))).split()
    await shell.paste(f"KEY_A={key_a} KEY_B={key_b}\nKVFENCE_LISTEN=127.0.0.1:0 >audit {serve.partition('#')[0]} &")
    requests = example("README.md", "curl").replace("127.0.0.1:8080", await shell.address())
    assert cache_statuses((await shell.paste(requests)).replace("\r", "")) == MISS_HIT_MISS


async def test_the_tutorial(shell):
    with running_demo("--no-probe") as demo:
        await shell.paste("\n".join(re.findall(r"(?m)^export .*", demo.tour)))
        address = re.search(r"127\.0\.0\.1:\d+(?=/v1/)", demo.tour)[0]
        steps = [step.replace("127.0.0.1:8080", address) for step in blocks("sh", "docs/tutorial.md")]
        _, asked, status, erased, removed = [(await shell.paste(step)).replace("\r", "") for step in steps]
        async with httpx.AsyncClient(follow_redirects=True) as browser:
            signed_in = await browser.get(re.search(r"http://\S+token=\S+", demo.tour)[0])
            onward = signed_in.url.join(re.search(r'content="0; url=([^"]+)"', signed_in.text)[1])
            assert "Tenants are isolated now" in (await browser.get(onward)).text
    assert asked == example("docs/tutorial.md", "cache-status", "text")
    assert [words for words in ("No problem", "33%", "sampled", "temperature 0") if words not in status] == []
    assert ('"entries": 1' in erased, cache_statuses(erased), '"tenant": "acme"' in removed) == (True, [MISS], True)


async def on_one_host(shell, engine_url, tmp_path, stack):
    """Follows the deployment guide, and returns the gateway's address."""

    def step(holding):
        return example("docs/deployment.md", holding)

    shutil.copy(ROOT / "deploy/make-secrets", tmp_path)
    await shell.paste(step("./make-secrets"))
    redis = Path(stack.enter_context(TemporaryDirectory())) / "redis"  # A socket's path has to be short.
    start = step("redis-server").replace("http://127.0.0.1:8000", engine_url)
    start = start.replace("--port 6379", f"--port 0 --unixsocket {redis} --logfile redis.log")
    start = re.sub(r"redis://(.*@)127.0.0.1:6379", patient(rf"unix://\1{redis}"), start)
    servers, export, rest = re.sub(":808[01]", ":0", start).partition("export")
    await shell.paste(servers)
    await eventually(redis.exists)
    assert "NOAUTH" in await shell.paste(f"redis-cli -s {redis} ping || true")
    assert "isolated" in await shell.paste(export + rest)
    public, admin = await shell.address(), await shell.address("admin_url")
    asked = await shell.paste(f"KVFENCE_ADMIN_LISTEN={admin}\n" + step("ask()").replace("127.0.0.1:8080", public))
    assert (cache_statuses(asked.replace("\r", "")), "tenant_b" in asked) == (MISS_HIT_MISS, True)
    return public


async def test_the_steps_for_one_host_and_then_every_guide(shell, engine_url, tmp_path, stack):
    public, printed = await on_one_host(shell, engine_url, tmp_path, stack), {}
    expected = {
        "onboarding": [
            "200 OK",
            "member user=ann@example.com",
            '"cost_per_month": "20"',
            '"key":"kvf_',
            '"max_concurrency": "8"',
            '"tenant": "bolt"',
        ],
        "billing": ["PROMPT_TOKENS", '"tenant":"acme"'],
        "erasing": ['"user_tag":"'],
        "auditor": ["Intact", "Wrote acme.html"],
        "hit-rate": ["The request was new", '"mode": "all"'],
        "public-prefixes": ["SAVED"],
        "sizing": ["Tenants: 1.", "kvfence_queued_requests"],
        "upgrading": ["No problem is known"],
    }
    assert {f"docs/guides/{name}.md" for name in expected} == {page for page in PAGES if "guides" in page}
    for name in expected:
        for commands in blocks("sh", f"docs/guides/{name}.md"):
            printed[name] = printed.get(name, "") + await shell.paste(commands.replace("127.0.0.1:8080", public))
            if "> policies/" in commands:
                await eventually(lambda: "policy_reload" in (tmp_path / "audit.jsonl").read_text())
    assert [(name, words) for name in expected for words in expected[name] if words not in printed[name]] == []
    assert "acme" in (tmp_path / "usage.csv").read_text()
    assert json.loads((tmp_path / "receipt.json").read_text())["user_tag"] in (tmp_path / "acme.html").read_text()


async def test_the_clients_python_examples_reach_the_engine(gateway, upstream):
    used = "assert chat.invoke('Hello?').content\nassert embeddings.embed_query('Hello?')"
    code = "\n".join([*blocks("python", "docs/clients.md"), used])
    variables = environment(OPENAI_BASE_URL=gateway.url + "/v1", OPENAI_API_KEY=key_of("a"))
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", code], env=variables, check=True)
    assert [request.path for request in upstream.received] == [
        "/v1/responses",
        "/v1/chat/completions",
        "/v1/embeddings",
    ]


def test_no_python_example_is_left_untested():
    """The one in grpc.md runs in tests/grpc."""
    assert {page for page in PAGES if blocks("python", page)} == {"docs/clients.md", "docs/grpc.md"}


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.partition(":")[0])
def test_a_policy_example_loads(text, tmp_path):
    rest = base_policy("http://127.0.0.1:8000", tenants=("tenant_a", "tenant_b"))
    shown = yaml.safe_load(text)
    (tmp_path / "example.yaml").write_text(text, encoding="utf-8")
    for request in filter(None, (entry.get("request") for entry in shown.get("public_prefixes", {}).values())):
        (tmp_path / request).parent.mkdir(exist_ok=True)
        (tmp_path / request).write_text('{"model": "m"}')
    write_policy(tmp_path / "rest.yaml", {name: rest[name] for name in rest.keys() - shown.keys()})
    assert load_policy(tmp_path).model_fields_set >= shown.keys()


def commands_in(text):
    """The words after each `kvfence` that starts a command, in shell blocks and in code spans."""
    shell = [code.replace("\\\n", " ") for language, code in FENCED.findall(text) if language == "sh"]
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCED.sub("", text))]
    start = r"(?:^|[(|] ?|-- |=\S+ |exec kvfence )kvfence (?!kvfence)"
    return [found for code in shell + spans for found in re.findall(rf"(?m){start}([a-z-][^#|&)\n]*)", code)]


def unknown_in(line, command):
    words = re.findall(r"[^\s\[\]]+", line)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        name = words.pop(0)
        if (command := command.commands.get(name)) is None:
            return [name]
    flags = {"--help", *(flag for option in command.params for flag in option.opts + option.secondary_opts)}
    return [word for word in words if word.startswith("--") and word.partition("=")[0] not in flags]


def test_every_command_and_flag_that_is_shown_exists():
    root = typer.main.get_command(build_app())
    shown = [(page, line) for page, text in PAGES.items() for line in commands_in(text)]
    assert [(page, line) for page, line in shown if unknown_in(line, root)] == []
    assert {line.split()[0] for _, line in shown} >= root.commands.keys()


def test_every_help_ends_with_a_command_that_exists():
    root = typer.main.get_command(build_app())
    for command in (
        root,
        *root.commands.values(),
        *(
            one
            for name in ("key", "operator", "tenant", "audit", "prefix")
            for one in root.commands[name].commands.values()
        ),
    ):
        shown = commands_in(command.epilog)
        assert shown, command.name
        assert [line for line in shown if unknown_in(line, root)] == []


@pytest.mark.parametrize(
    ("page", "heading", "name"),
    [
        ("docs/cli.md", "Settings", "serve"),
        ("docs/cli.md", "Capturing a prefix", "prefix capture"),
        ("docs/probe.md", "The probe", "probe"),
    ],
)
def test_a_table_of_flags_has_those_of_its_command(page, heading, name):
    command = typer.main.get_command(build_app())
    for word in name.split():
        command = command.commands[word]
    section = PAGES[page].partition(f"# {heading}\n")[2].partition("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith(("| `--", "| `KVFENCE_"))]
    shown = set(re.findall(r"`(--[a-z-]+)", "\n".join(rows)))
    assert shown == {flag for option in command.params for flag in option.opts if flag.startswith("--")}


def test_every_setting_is_documented():
    named = set(re.findall(r"KVFENCE_(\w+)", PAGES["docs/cli.md"]))
    assert {name.upper() for name in Settings.model_fields} - named == set()


def anchors_in(path):
    headings = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", path.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    name, _, anchor = unquote(link).partition("#")
    target = (ROOT / page).parent / name if name else ROOT / page
    return target.exists() and (not anchor or anchor in anchors_in(target))


def test_every_relative_link_and_anchor_resolves():
    prose = {page: re.sub(r"`[^`]*`", "", FENCED.sub("", text)) for page, text in PAGES.items()}
    links = [(page, link) for page, text in prose.items() for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", text)]
    assert len(links) > len(PAGES)
    assert [link for link in links if not resolves(*link)] == []
