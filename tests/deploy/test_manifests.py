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


def test_kustomize_renders_a_gateway_that_has_time_to_drain():
    rendered = yaml.safe_load_all(run_tool("kubectl", "kustomize", DEPLOY / "kubernetes"))
    objects = {(each["kind"], each["metadata"]["name"]): each for each in rendered}
    pod = objects["Deployment", "kvfence"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    environment = {each["name"]: each.get("value") for each in container["env"]}
    _, sleep = container["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(sleep) + int(environment["KVFENCE_GRACE_SECONDS"])
    assert "policy.yaml" in objects["ConfigMap", pod["volumes"][0]["configMap"]["name"]]["data"]
