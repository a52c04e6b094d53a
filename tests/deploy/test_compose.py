import yaml

from tests.deploy.tools import DEPLOY, run_tool


def test_compose_renders_and_keeps_the_backends_private():
    rendered = run_tool("docker-compose", "--profile", "monitoring", "config", cwd=DEPLOY)
    services = yaml.safe_load(rendered)["services"]
    published = {
        (name, port["host_ip"], port["target"]) for name in services for port in services[name].get("ports", [])
    }
    assert published == {
        ("kvfence", "127.0.0.1", 8080),
        ("kvfence", "127.0.0.1", 8081),
        ("prometheus", "127.0.0.1", 9090),
        ("grafana", "127.0.0.1", 3000),
    }
    gateway = services["kvfence"]
    (data,) = [one["target"] for one in gateway["volumes"] if one["type"] == "volume"]
    assert [data in gateway["environment"][f"KVFENCE_{name}"] for name in ("DATABASE_URL", "AUDIT_LOG")] == [True, True]
    for backend in ("redis", "vllm"):
        networks = services[backend]["networks"].keys()
        assert {name for name in services if networks & services[name]["networks"].keys()} == {backend, "kvfence"}


def test_compose_waits_longer_than_the_gateway_drains():
    gateway = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["kvfence"]
    assert (gateway["environment"]["KVFENCE_GRACE_SECONDS"], gateway["stop_grace_period"]) == (600, "630s")


def test_make_secrets_writes_every_file_that_compose_mounts(tmp_path):
    run_tool(DEPLOY / "make-secrets", cwd=tmp_path)
    secrets = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["secrets"]
    assert [name for name, secret in secrets.items() if not (tmp_path / secret["file"]).read_text()] == []
