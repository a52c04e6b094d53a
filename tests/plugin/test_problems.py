"""What the plugin reports as wrong reaches the operator by every way, with its reason and its remedy."""

import html
import time

import pytest

from kvfence.cli.check.run import results
from kvfence.server.listener import listening
from kvfence.upstream.plugin.status import UNSALTED_SECONDS, ProblemKind
from kvfence_vllm.guard import OTHER_RELEASE, Obstacle
from tests.plugin.installed import Plugin, console_page, metrics_have, replica_of
from tests.support.admin import kvfence
from tests.support.gateway import ADMIN_KEY, ANY_PORT, base_policy, eventually, merged, write_policy

OFF = Obstacle("its self-test failed", "Use <b>another</b> release.")


def turn_off(plugin):
    plugin.ranks[1].obstacle = OFF


def lose_media(plugin):
    plugin.media.obstacle = OFF


def connect(plugin):
    plugin.ranks[1].connectors = ["NixlConnector", "LMCacheConnectorV1"]


def go_round(plugin):
    plugin.ranks[1].salts.unsalted_at = time.time() - UNSALTED_SECONDS + 60


@pytest.fixture
def checked(tmp_path, upstream):
    async def checked(**changes):
        write_policy(tmp_path / "policy.yaml", merged(base_policy(upstream.url), changes))
        return [one async for one in results(tmp_path / "policy.yaml") if one.subject.endswith("KV cache")]

    return checked


@pytest.mark.parametrize(
    ("spoil", "kind", "reason", "remedy"),
    [
        (turn_off, "inactive", "plugin is installed but off: its self-test failed", OFF.remedy),
        (lose_media, "unfenced", "plugin could not fence media", OFF.remedy),
        (connect, "connector", "KV connector LMCacheConnectorV1 ignores the salt", "Use LMCacheMPConnector"),
        (go_round, "unsalted", "with no salt reached the engine", "A router drops cache_salt, or a client"),
    ],
)
async def test_a_problem_shows_everywhere_until_it_is_mended(
    start, upstream, new_upstream, stack, checked, spoil, kind, reason, remedy
):
    plugin, hook = Plugin(upstream, ranks=2), await new_upstream()
    gateway = await start({"alerts": {"webhook_url": hook.url}}, admin_key=ADMIN_KEY)
    series = f'kvfence_plugin_problems{{kind="{kind}",replica="{upstream.url}",upstream="main"}}'
    await metrics_have(gateway, f"{series} 0.0")
    assert (await gateway.admin("GET", "/problems")).json()["problems"] == []

    spoil(plugin)
    await metrics_have(gateway, f"{series} 1.0")
    await eventually(lambda: hook.received)
    (problem,), (result,) = (await gateway.admin("GET", "/problems")).json()["problems"], await checked()
    status = await kvfence("status", "--url", await stack.enter_async_context(listening(gateway.app.admin, ANY_PORT)))
    page = await console_page(gateway)
    assert (problem["level"], result.level, hook.last["kind"]) == ("fault", "fault", "plugin_problem")
    assert ("<b>another" in page, "<b>another" in hook.last["text"]) == (False, False)
    for text in (str(problem), f"{result.finding} {result.fix}", status.stdout, page, hook.last["text"]):
        text = " ".join(html.unescape(text).split())
        assert (reason in text, remedy in text) == (True, True), text

    plugin.ranks[1], plugin.media.obstacle = plugin.rank, None
    await metrics_have(gateway, f"{series} 0.0")
    assert (await gateway.admin("GET", "/problems")).json()["problems"] == []


async def test_a_plugin_that_is_off_is_not_said_to_be_missing(start, upstream, checked):
    Plugin(upstream, obstacle=OFF)
    gateway = await start(admin_key=ADMIN_KEY)
    replica = await replica_of(gateway)
    assert (replica["plugin"]["installed"], replica["plugin"]["active"]) == (True, False)
    assert replica["channels"][3]["remedy"] == f"The plugin is installed but off: {OFF.reason}. {OFF.remedy}"
    assert [one.fix for one in await checked(cache_policy={"a": {"engine_tokens": 1}})] == [OFF.remedy] * 2
    (engine,) = (await gateway.admin("DELETE", "/tenants/a/cache")).json()["engines"]
    assert (engine["confirmed"], engine["reason"]) == (False, replica["channels"][3]["remedy"])


async def test_a_plugin_that_could_not_attach_itself_is_off_and_fences_no_grammar(upstream, checked):
    Plugin(upstream).is_attached = False
    found = await checked()
    assert {(one.level, one.fix) for one in found} == {("fault", OTHER_RELEASE)}
    assert ("could not attach itself" in found[0].finding, "fence grammars" in found[1].finding) == (True, True)


@pytest.mark.parametrize(
    "options",
    [
        {"obstacle": Obstacle("prefix caching is off", None), "generates": False},
        {"connectors": ["OffloadingConnector", "LMCacheMPConnector", "NixlConnector"]},
    ],
)
async def test_a_pooling_model_with_no_cache_and_a_sound_connector_are_no_problem(upstream, checked, options):
    Plugin(upstream, **options)
    assert [one.level for one in await checked(cache_policy={"a": {"engine_tokens": 1}})] == ["ok"]


async def test_an_unsalted_request_of_long_ago_is_no_problem(upstream, checked):
    Plugin(upstream).rank.salts.unsalted_at = time.time() - UNSALTED_SECONDS
    assert [one.level for one in await checked()] == ["ok"]


@pytest.mark.parametrize(
    ("reason", "generates", "level", "words"),
    [(None, True, "ok", "pool of 768"), ("why", True, "fault", "but off: why"), ("why", False, "ok", "why")],
)
async def test_an_older_plugin_is_still_read(upstream, checked, reason, generates, level, words):
    figures = {"block_tokens": 16, "pool_tokens": 768, "max_request_tokens": 256, "resident_tokens": {}}
    rank = {"active": reason is None, "reason": reason, "generates": generates, **figures}
    upstream.pages["/v1/kvfence/status"] = {"protocol": 1, "ranks": [rank]}
    assert [(one.level, words in one.finding) for one in await checked()] == [(level, True)]


async def test_the_plugins_words_are_bounded_and_printable(upstream, checked):
    words, connectors = "\x1b[2J\n" + "x" * 10_000, [*map(str, range(100)), "HF3FSKVConnector"]
    unfenced = {f"{number}{words}": words for number in range(100)}
    Plugin(upstream, obstacle=Obstacle(words, words), unfenced=unfenced, connectors=connectors)
    found = await checked()
    assert (len(found), "HF3FSKVConnector" in found[0].finding) == (18, True)
    assert all(len(text) < 400 and text.isprintable() for one in found for text in (one.finding, one.fix))


async def test_no_plugin_is_no_problem(start, upstream):
    gateway = await start(admin_key=ADMIN_KEY)
    assert (await replica_of(gateway))["plugin"]["installed"] is False
    for kind in ProblemKind:
        await metrics_have(gateway, f'{{kind="{kind}",replica="{upstream.url}",upstream="main"}} 0.0')
