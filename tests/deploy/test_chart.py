"""What Helm renders from the chart. test_kubernetes.py installs it."""

import json
import shutil
import subprocess
import tomllib

import pytest
import yaml

from kvfence.policy.loader import load_policy
from tests.deploy.tools import CHECKOUT, DEPLOY, EVERY_OPTION

CHART = DEPLOY / "chart"
GATEWAY = ("kvfence", {"app": "kvfence"})
VLLM_ROUTER = CHART / "examples/vllm-router.yaml"
ROUTER = {"url": "http://router", "kind": "smg", "selector": {"app": "router"}}
DIRECT = "# Not http://router\nupstreams: {main: {url: 'http://engine:8000'}}\n"
pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")


def helm(values, *flags):
    command = ["helm", "template", "kvfence", CHART, "-n", "kvfence", *flags, "-f", "-"]
    values = json.dumps({"image": {"registry": "registry.example.com"}, **values})
    return subprocess.run(command, input=values, capture_output=True, text=True, check=False)


def render(*flags, **values):
    done = helm(values, *flags)
    assert (done.returncode, done.stderr) == (0, "")
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(done.stdout) if one}


def pod_of(objects, name="kvfence"):
    workload = objects.get(("StatefulSet", name)) or objects["Deployment", name]
    pod = workload["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container, {one["name"]: one.get("value") for one in container.get("env", [])}


def policy_of(objects, folder):
    for name, text in objects["ConfigMap", "kvfence-policy"]["data"].items():
        (folder / name).write_bytes(text.encode())
    return load_policy(folder)


def allows(rules, side, pod, port):
    """Whether a NetworkPolicy's rules admit a peer, given as its namespace and labels."""
    namespace, labels = pod

    def selects(peer):
        home = {"matchLabels": {"kubernetes.io/metadata.name": "kvfence"}}
        in_namespace = peer.get("namespaceSelector", home)["matchLabels"] == {"kubernetes.io/metadata.name": namespace}
        return in_namespace and peer.get("podSelector", {}).get("matchLabels", {}).items() <= labels.items()

    return any(
        (not rule.get("ports") or port in [one["port"] for one in rule["ports"]])
        and (not rule.get(side) or any(map(selects, rule[side])))
        for rule in rules
    )


def reaches(objects, name, pod, port):
    return allows(objects["NetworkPolicy", name]["spec"]["ingress"], "from", pod, port)


def test_the_defaults_keep_the_audit_log_and_fence_the_backends(tmp_path):
    objects = render()
    _, container, variables = pod_of(objects)
    spec = objects["StatefulSet", "kvfence"]["spec"]
    (claim,) = [one["metadata"]["name"] for one in spec["volumeClaimTemplates"]]
    (folder,) = [one["mountPath"] for one in container["volumeMounts"] if one["name"] == claim]
    assert variables["KVFENCE_AUDIT_LOG"] == f"{folder}/$(POD_NAME).jsonl"
    assert (spec["replicas"], set(spec["persistentVolumeClaimRetentionPolicy"].values())) == (2, {"Retain"})
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    assert container["image"] == f"registry.example.com/kvfence:{version}"
    assert policy_of(objects, tmp_path).upstreams["main"].expand_addresses
    assert "Secret" not in {kind for kind, _ in objects}
    peers = [GATEWAY, ("kvfence", {}), ("other", GATEWAY[1]), ("monitoring", {})]
    for name, port in (("kvfence-backends", 8000), ("kvfence-redis", 6379)):
        assert [reaches(objects, name, peer, port) for peer in peers] == [True, False, False, False]
    assert [reaches(objects, "kvfence", peer, 8081) for peer in peers] == [False, False, False, True]
    assert all(reaches(objects, "kvfence", peer, 8080) for peer in peers)


@pytest.mark.parametrize(("drain", "grace"), [({}, 600), ({"delaySeconds": 45, "graceSeconds": 3600}, 3600)])
def test_a_pod_is_given_longer_than_it_drains(drain, grace):
    objects = render("-f", VLLM_ROUTER, drain=drain)
    for name in ("kvfence", "vllm", "vllm-router"):
        pod, container, _ = pod_of(objects, name)
        _, delay = container["lifecycle"]["preStop"]["exec"]["command"]
        assert int(delay) >= 10
        assert (pod["terminationGracePeriodSeconds"], pod["enableServiceLinks"]) == (int(delay) + grace + 30, False)
    assert pod_of(objects)[2]["KVFENCE_GRACE_SECONDS"] == str(grace)
    assert pod_of(objects, "vllm")[1]["readinessProbe"]["timeoutSeconds"] == 5
    assert f"--shutdown-timeout={grace}" in pod_of(objects, "vllm")[1]["args"]


def test_a_policy_is_carried_whole_and_its_edit_changes_nothing_else(tmp_path):
    before, files = render(), {"codex.json": '{"text": "{{ .Values }}"}\n\n', "z.json": " {}\n"}
    edited = render(policy={"limit_policy": {"default": {"tokens_per_month": 50_000_000}}}, policyFiles=files)
    assert [name for name in before if before[name] != edited[name]] == [("ConfigMap", "kvfence-policy")]
    data = edited["ConfigMap", "kvfence-policy"]["data"]
    assert (files.items() <= data.items(), "tokens_per_month: 50000000\n" in data["policy.yaml"]) == (True, True)
    assert policy_of(edited, tmp_path).upstreams.keys() == {"main"}

    (saved := tmp_path / "policy.yaml").write_bytes(b"\xef\xbb\xbfupstreams:\r\n  own: {url: 'http://own'}\r\n")
    assert policy_of(render("--set-file", f"policy={saved}"), tmp_path).upstreams.keys() == {"own"}
    split = render(policyFiles={"upstreams.yaml": saved.read_bytes().decode()})
    assert policy_of(split, tmp_path).upstreams.keys() == {"own"}


@pytest.mark.parametrize("router", ["llm-d", "vllm-router"])
def test_an_example_reaches_each_pod_and_lets_nobody_round_the_gateway(router, tmp_path):
    example = CHART / "examples" / f"{router}.yaml"
    objects = render("-f", example, networkPolicy={"egress": [{"ports": [{"port": 5432}]}]})
    upstream, service = policy_of(objects, tmp_path).upstreams["main"], objects["Service", "engine-pods"]
    namespace, values = service["metadata"]["namespace"], yaml.safe_load(example.read_text())["router"]
    assert (upstream.router, upstream.expand_addresses) == (router, False)
    assert upstream.pods[0] in (f"http://engine-pods.{namespace}:8000", "http://engine-pods:8000")
    assert (service["spec"]["clusterIP"], service["spec"]["publishNotReadyAddresses"]) == ("None", True)
    assert (
        objects["NetworkPolicy", "kvfence-backends"]["spec"]["podSelector"]["matchLabels"]
        == service["spec"]["selector"]
    )

    engine, front = (namespace, service["spec"]["selector"]), (namespace, values["selector"])
    peers = [GATEWAY, front, (namespace, {}), ("monitoring", {})]
    for name, port in (("kvfence-backends", 8000), ("kvfence-router", values["port"])):
        assert objects["NetworkPolicy", name]["metadata"]["namespace"] == namespace
        assert [reaches(objects, name, peer, port) for peer in peers] == [True, True, False, False]
    egress, other = objects["NetworkPolicy", "kvfence"]["spec"]["egress"], ("other", {})
    calls = [(engine, 8000), (front, values["port"]), (("kvfence", {"app": "kvfence-redis"}), 6379)]
    assert all(allows(egress, "to", *call) for call in [*calls, (other, 53), (other, 5432)])
    assert not allows(egress, "to", other, 8000)


@pytest.mark.parametrize(("router", "url"), [("llm-d", "'{}'"), ("vllm-router", "['{}/v1/']")])
def test_an_example_leaves_a_text_policy_whole(router, url, tmp_path):
    example = CHART / "examples" / f"{router}.yaml"
    url = url.format(yaml.safe_load(example.read_text())["router"]["url"])
    text = f"plans: {{pro: {{}}}}\nupstreams:\n  own:\n    url: {url}\n"
    (values := tmp_path / "values.yaml").write_text(json.dumps({"policy": text}))
    assert render("-f", values, "-f", example)["ConfigMap", "kvfence-policy"]["data"] == {"policy.yaml": text}


def test_the_example_router_joins_the_users_values(tmp_path):
    ingress = {"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": "{{ .Release.Name }}"}}
    own = {"extraObjects": {"ingress": ingress}, "imagePullSecrets": [{"name": "pull"}]}
    objects = render("-f", VLLM_ROUTER, policy={"plans": {"pro": {}}}, **own)
    pod, container, _ = pod_of(objects, "vllm-router")
    assert (("Ingress", "kvfence") in objects, pod["imagePullSecrets"]) == (True, [{"name": "pull"}])
    policy = policy_of(objects, tmp_path)
    assert ("pro" in policy.plans, policy.upstreams["main"].url) == (True, ("http://vllm-router:8000",))
    image = container["image"].replace("registry.example.com", "$REGISTRY")
    assert f"docker build --tag {image} " in (CHECKOUT / "docs/deployment.md").read_text()


@pytest.mark.parametrize(
    ("resources", "limits"),
    [
        ({}, {"nvidia.com/gpu": 1}),
        ({"limits": {"memory": "8Gi"}}, {"memory": "8Gi", "nvidia.com/gpu": 1}),
        ({"limits": {"amd.com/gpu": 1}}, {"amd.com/gpu": 1}),
        ({"limits": {"nvidia.com/gpu": 0}}, {"nvidia.com/gpu": 0}),
    ],
)
def test_vllm_gets_an_nvidia_gpu_unless_it_names_a_device(resources, limits):
    _, container, _ = pod_of(render(vllm={"enabled": True, "resources": resources}), "vllm")
    assert container["resources"] == {"limits": limits}


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_notes_warn_of_a_single_vllm(replicas):
    # `helm template` prints no notes, so an object carries them.
    carrier = 'kind: Notes\nmetadata: {name: notes}\ntext: {{ include "kvfence/templates/NOTES.txt" . | toJson }}'
    objects = render(vllm={"enabled": True, "replicas": replicas}, extraObjects={"notes": carrier})
    for name in ("vllm.replicas", "vllm.image.tag", "vllm.modelsClaim"):
        assert (name in objects["Notes", "notes"]["text"]) == (replicas == 1)


def test_no_monitoring_peer_closes_the_admin_port():
    assert not reaches(render(networkPolicy={"monitoring": []}), "kvfence", ("monitoring", {}), 8081)


def test_every_option():
    objects = render(**EVERY_OPTION)
    pod, _, variables = pod_of(objects)
    volumes = {one["name"]: one for one in pod["volumes"]}
    assert volumes["audit"]["persistentVolumeClaim"] == {"claimName": "logs"}
    assert {one["secret"]["name"] for one in volumes["secrets"]["projected"]["sources"]} == {
        "kvfence",
        "pg-app",
        "cache",
    }
    assert (variables["KVFENCE_MAX_BODY_BYTES"], variables["KVFENCE_CORS_ORIGINS"]) == ("67108864", "*")
    assert [kind for kind, name in objects if name == "kvfence-redis"] == []
    assert "replicas" not in objects["Deployment", "kvfence"]["spec"]
    assert objects["HorizontalPodAutoscaler", "kvfence"]["spec"]["scaleTargetRef"]["kind"] == "Deployment"
    assert objects["PrometheusRule", "kvfence"]["spec"] == yaml.safe_load(
        (DEPLOY / "monitoring/alerts.yaml").read_text()
    )

    monitor = objects["ServiceMonitor", "kvfence"]["spec"]
    (endpoint,), wanted = monitor["endpoints"], monitor["selector"]["matchLabels"].items()
    services = [one for (kind, _), one in objects.items() if kind == "Service"]
    (scraped,) = [one for one in services if wanted <= one["metadata"]["labels"].items()]
    assert [(one["name"], one["port"]) for one in scraped["spec"]["ports"]] == [(endpoint["port"], 8081)]
    assert (endpoint["scheme"], endpoint["authorization"]["credentials"]["key"]) == ("https", "metrics")


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"image": {}}, "Set image.registry"),
        ({"replica": 3}, "replica"),
        ({"drain": {"graceSeconds": "10m"}}, "graceSeconds"),
        ({"audit": {"to": "disk"}}, "stdout"),
        ({"audit": {"claim": "logs"}}, "go together"),
        ({"audit": {"to": "claim"}}, "go together"),
        ({"autoscaling": {"minReplicas": 11}}, "is above"),
        ({"autoscaling": {"enabled": True}, "resources": None}, "needs resources.requests.cpu"),
        ({"env": {"KVFENCE_SECRET": "s"}}, "use secrets.secret"),
        ({"env": {"KVFENCE_GRACE_SECONDS": 900}}, "use drain.graceSeconds"),
        ({"policyConfigMap": "own", "policy": {"plans": {}}}, "one or the other"),
        ({"policyFiles": {"policy.yaml": ""}}, "Give it as policy"),
        ({"engines": {"enabled": False}}, "Set policy.upstreams"),
        ({"router": {"selector": {"app": "router"}}}, "Set all three"),
        ({"router": ROUTER, "policy": DIRECT}, "go round the router"),
        ({"router": ROUTER, "policy": "plans: {}"}, "go round the router"),
        ({"router": ROUTER, "policy": yaml.safe_load(DIRECT)}, "go round the router"),
        ({"router": ROUTER, "policyFiles": {"upstreams.yaml": DIRECT}}, "go round the router"),
        ({"policy": "policy.yaml"}, "use --set-file"),
        ({"policy": "- upstreams"}, "not a YAML mapping"),
        ({"extraObjects": {"ingress": {"kind": "Ingress"}}}, "apiVersion"),
        ({"vllm": {"enabled": True}, "engines": {"namespace": "other"}}, "release's namespace"),
        ({"networkPolicy": {"monitoring": [{"namespaceSelector": {"name": "monitoring"}}]}}, "namespaceSelector"),
        ({"serviceMonitor": {"enabled": True}, "tlsSecret": "tls"}, "serverName"),
        ({"podLabels": {"app": "other"}}, "may not set `app`"),
    ],
)
def test_a_mistake_is_refused_by_name(values, words):
    done = helm(values)
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr
