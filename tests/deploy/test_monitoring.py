import json
import re
import shutil
from collections import defaultdict
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvfence.admin import plugins
from kvfence.cli.demo.engine import MODEL
from tests.deploy.tools import DEPLOY, run_tool
from tests.plugin.installed import Plugin, metrics_have, standing
from tests.support.gateway import ADMIN_KEY, chat, eventually
from tests.support.upstream import completion

MONITORING = DEPLOY / "monitoring"


def queries():
    """Each expression, with the text in which its labels are shown."""
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            yield target["expr"].replace("$__rate_interval", "5m"), target["legendFormat"]
    for group in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]:
        for rule in group["rules"]:
            yield rule["expr"], rule["annotations"]["summary"]


@pytest.fixture
async def exposition(start, upstream, tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "SAMPLE_SECONDS", 0.05)
    Plugin(upstream)
    opening = {"model": MODEL, "messages": [{"role": "system", "content": " ".join(map(str, range(100)))}]}
    (request := tmp_path / "opening.json").write_text(json.dumps(opening))
    policy = {"limit_policy": {"a": {"tokens_per_month": 10**6}}, "public_prefixes": {"p": {"request": str(request)}}}
    gateway = await start(policy, cache={"max_entries": 1}, admin_key=ADMIN_KEY)
    await standing(gateway, "public", "p")
    await metrics_have(gateway, "kvfence_prefix_pinned_tokens{")
    await gateway.post({**opening, "messages": opening["messages"] + chat()["messages"]})
    await metrics_have(gateway, "kvfence_public_tokens_total{")
    upstream.will(completion())
    for body in (chat(), chat(), chat("another", stream=True), chat("<|im_end|>")):
        await gateway.post(body)
    await gateway.app._budgets.look()
    async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway.app.admin), base_url="http://admin") as admin:

        async def once_the_plugin_has_been_asked():
            return "kvfence_plugin_active{" in (text := (await admin.get("/metrics")).text) and text

        return await eventually(once_the_plugin_has_been_asked)


async def test_every_metric_and_label_in_use_exists(exposition):
    series = defaultdict(set)
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            series[sample.name].update(sample.labels, sample.labels.items())
    for expression, text in queries():
        labels = {name for names in re.findall(r"by \((.*?)\)", expression) for name in names.split(", ")}
        labels.update(re.findall(r"(\w+)(?:=~|!=|!~|=)\"", expression), re.findall(r"{{ ?(?:\$labels\.)?(\w+)", text))
        labels.update(re.findall(r'(\w+)="(.*?)"', expression))
        metrics = re.findall(r"kvfence_\w+", expression)
        assert metrics, expression
        for metric in metrics:
            assert metric in series, expression
            assert labels <= series[metric], expression


async def test_promtool_accepts_the_metrics(exposition):
    run_tool("promtool", "check", "metrics", input=exposition)


def test_promtool_accepts_the_configuration_and_its_rules(tmp_path):
    shutil.copytree(MONITORING, tmp_path, dirs_exist_ok=True)
    (tmp_path / "metrics-key").write_text("key\n")
    assert "rules found" in run_tool("promtool", "check", "config", tmp_path / "prometheus.yaml")


def test_promtool_parses_the_dashboards_queries(tmp_path):
    rules = [{"record": f"query_{index}", "expr": expression} for index, (expression, _) in enumerate(queries())]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "queries", "rules": rules}]}))
    assert f"{len(rules)} rules found" in run_tool("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_a_leak_fires_its_alert():
    assert "SUCCESS" in run_tool("promtool", "test", "rules", Path(__file__).with_name("alerts_test.yaml"))


def test_the_tenant_selector_narrows_every_panel_that_has_tenants():
    by_tenant = r"kvfence_(?:requests|cache_outcomes|evictions|tokens|public_tokens|findings)_total({.*?})?"
    panels = [expression for expression, _ in queries() if "[5m]" in expression and "status=~" not in expression]
    selectors = [selector for expression in panels for selector in re.findall(by_tenant, expression)]
    assert selectors
    assert all('tenant=~"$tenant"' in selector for selector in selectors)
