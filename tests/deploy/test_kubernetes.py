"""The guide's steps against a real API server. It has no node, so the test itself starts the pods' processes."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import trustme

from tests.deploy.tools import CHECKOUT, DEPLOY, EVERY_OPTION
from tests.support.redis import free_port

GUIDE = re.findall(r"(?ms)^```sh\n(.*?)^```", (CHECKOUT / "docs/deployment.md").read_text())
GATEWAY = ("StatefulSet", "kvfence")
pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("kube-apiserver", "etcd", "kubectl", "helm"))),
    reason="needs kube-apiserver, etcd, kubectl and helm",
)


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(command, **options):
    deadline = time.monotonic() + 60
    while (done := subprocess.run(command, capture_output=True, text=True, **options)).returncode:
        assert time.monotonic() < deadline, done.stderr
        time.sleep(0.2)


@pytest.fixture
def shell(tmp_path):
    """Runs commands in a copy of deploy/, with kubectl pointed at a new cluster."""
    folder = shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns("secrets", "policies"))
    (folder / "values.yaml").unlink(missing_ok=True)
    authority, (client, peer, port) = trustme.CA(), (free_port() for _ in range(3))
    issued = authority.issue_cert("llm.example.com")
    issued.cert_chain_pems[0].write_to_path(crt := folder / "tls.crt")
    issued.private_key_pem.write_to_path(key := folder / "tls.key")
    (tmp_path / "tokens").write_text("token,admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {"clusters": [{"name": "t", "cluster": cluster}], "users": [{"name": "t", "user": {"token": "token"}}]}
    config |= {"contexts": [{"name": "t", "context": {"cluster": "t", "user": "t"}}], "current-context": "t"}
    (tmp_path / "config").write_text(json.dumps(config))
    variables = os.environ | {"KUBECONFIG": str(tmp_path / "config"), "KUBECACHEDIR": str(tmp_path / "cache")}
    variables |= {"HELM_CACHE_HOME": str(tmp_path / "cache"), "REGISTRY": "registry.example.com"}
    store = f"http://127.0.0.1:{client}"
    etcd = [
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    ]
    server = [
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        f"--secure-port={port}",
        "--token-auth-file=tokens",
    ]
    server += [
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    server += [f"--tls-cert-file={crt}", f"--tls-private-key-file={key}", "--service-account-issuer=test"]
    server += [f"--service-account-key-file={crt}", f"--service-account-signing-key-file={key}"]

    def shell(commands, **more):
        done = subprocess.run(["sh", "-ec", commands], cwd=folder, env=variables | more, capture_output=True, text=True)
        assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
        return done.stdout

    with running("etcd", *etcd, cwd=tmp_path), running("kube-apiserver", *server, cwd=tmp_path):
        wait_for(["kubectl", "get", "--raw", "/readyz"], env=variables)
        yield shell


def step(holding):
    return next(commands for commands in GUIDE if holding in commands)


def objects_in(shell):
    listed = json.loads(shell("kubectl -n kvfence get statefulset,deploy,secret,configmap,service,netpol -o json"))
    return {(one["kind"], one["metadata"]["name"]): one for one in listed["items"]}


def write_volume(folder, files):
    """As the kubelet does: each file is a link through `..data`, which an update replaces in one step."""
    version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, data in files.items():
        (version / name).write_bytes(data)
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").replace(folder / "..data")
    for name in files:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")


def files_of(volume, objects):
    if "configMap" in volume:
        texts = objects["ConfigMap", volume["configMap"]["name"]]["data"]
        return {name: text.replace("engine:8000", f"127.0.0.1:{free_port()}").encode() for name, text in texts.items()}
    files = {}
    for source in volume.get("projected", {}).get("sources", [volume]):
        if secret := source.get("secret"):
            data = objects["Secret", secret.get("name") or secret["secretName"]]["data"]
            items = secret.get("items") or [{"key": key, "path": key} for key in data]
            files |= {item["path"]: base64.b64decode(data[item["key"]]) for item in items}
    return files


def container_of(objects, workload, root):
    """Writes the pod's volumes under `root`, and returns its container with every path moved there."""
    spec = objects[workload]["spec"]
    (container,), volumes = spec["template"]["spec"]["containers"], spec["template"]["spec"]["volumes"]
    volumes = {one["name"]: one for one in volumes + [one["metadata"] for one in spec.get("volumeClaimTemplates", [])]}
    for mount in container["volumeMounts"]:
        (folder := Path(root + mount["mountPath"])).mkdir(parents=True)
        write_volume(folder, files_of(volumes[mount["name"]], objects))
    return json.loads(re.sub(r'"(/etc/|/run/|/var/)', rf'"{root}\1', json.dumps(container)))


@contextmanager
def gateway_pod(container, variables):
    """Runs the image's command until its probes pass, and stops it as the kubelet would."""
    with running(sys.executable, "-m", "kvfence", "serve", env=variables) as process:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            asked = container[probe]["httpGet"]
            assert (asked["scheme"], asked["port"]) == ("HTTPS", "http")
            wait_for([sys.executable, "-m", "kvfence.healthcheck", asked["path"]], env=variables)
        yield
        process.terminate()
        assert process.wait(30) == 0


def test_the_guide_works_on_a_new_cluster_and_the_pods_run_with_tls(shell, postgres, tmp_path):
    shell(step("./make-secrets"))
    for change in ("", "touch secrets/previous", "rm secrets/previous"):
        shell(f"{change}\n{step('secret generic')}", DATABASE_URL=postgres.new_database())
    shell(step("cat > values.yaml"))
    shell("kubectl -n kvfence create secret tls tls --cert tls.crt --key tls.key; echo 'tlsSecret: tls' >> values.yaml")
    shell(step("cat > values.yaml"))
    objects = objects_in(shell)
    assert ("previous" in objects["Secret", "kvfence"]["data"], ("Service", "vllm") in objects) == (False, False)

    redis = container_of(objects, ("Deployment", "kvfence-redis"), f"{tmp_path}/redis")
    gateway = container_of(objects, GATEWAY, f"{tmp_path}/kvfence")
    redis_port, port, admin_port = (free_port() for _ in range(3))
    variables = {
        one["name"]: one["value"].replace("$(POD_NAME)", "kvfence-0") for one in gateway["env"] if "value" in one
    }
    variables |= {"KVFENCE_LISTEN": f"127.0.0.1:{port}", "KVFENCE_ADMIN_LISTEN": f"127.0.0.1:{admin_port}"}
    variables |= {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")}
    variables["KVFENCE_POLICY"] = f"{tmp_path}/kvfence/etc/kvfence"
    url, audit = Path(variables["KVFENCE_REDIS_URL_FILE"]), Path(variables["KVFENCE_AUDIT_LOG"])
    url.write_text(url.read_text().replace("kvfence-redis:6379", f"127.0.0.1:{redis_port}"))
    with running(*redis["args"], "--bind", "127.0.0.1", "--port", str(redis_port), cwd=tmp_path):
        with gateway_pod(gateway, variables):
            for command in ("tenant add acme", "key new acme", "erase acme"):
                wait_for(["kvfence", *command.split()], env=variables)
            assert httpx.get(f"https://127.0.0.1:{port}/v1/models", verify=False).status_code == 401

            shell("echo 'policy: {plans: {pro: {}}}' >> values.yaml\n" + step("cat > values.yaml"))
            edited = objects_in(shell)
            assert edited[GATEWAY]["spec"] == objects[GATEWAY]["spec"]
            write_volume(Path(variables["KVFENCE_POLICY"]), files_of({"configMap": {"name": "kvfence-policy"}}, edited))
            wait_for(["grep", "-q", "policy_reload", audit])
        with gateway_pod(gateway, variables):
            wait_for(["kvfence", "key", "new", "acme"], env=variables)
    verified = subprocess.check_output(["kvfence", "audit", "verify", audit], env=variables, text=True)
    assert ("Intact" in verified, audit.read_text().count('"key_issued"')) == (True, 2)


def operator_kind(kind):
    """Stands in for one of the Prometheus operator's definitions, and checks no field."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": f"{kind.lower()}s"},
    }
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return json.dumps({**head, "metadata": {"name": f"{kind.lower()}s.{spec['group']}"}, "spec": spec})


def test_the_chart_takes_over_from_the_manifests_and_then_takes_every_option(shell):
    shell(step("./make-secrets") + step("secret generic"), DATABASE_URL="postgresql://db/kvfence")
    shell(f"kubectl apply -f {Path(__file__).with_name('former_manifests.yaml')}")
    before = objects_in(shell)
    shell(re.sub(r".*rollout status.*", "", step("--take-ownership")))
    after = objects_in(shell)
    for kept in (
        ("Deployment", "kvfence-redis"),
        ("Deployment", "vllm"),
        ("Service", "kvfence"),
        ("Service", "engine"),
    ):
        assert after[kept]["spec"] == before[kept]["spec"]
    for kept in (("Secret", "kvfence"), ("ConfigMap", "kvfence-policy")):
        assert after[kept]["data"] == before[kept]["data"]
    assert (GATEWAY in after, ("Deployment", "kvfence") in after) == (True, False)
    assert "prometheus" not in json.dumps(after["NetworkPolicy", "kvfence-backends"]["spec"])

    for kind in ("ServiceMonitor", "PrometheusRule"):
        shell('echo "$KIND" | kubectl create -f -', KIND=operator_kind(kind))
    shell("kubectl wait --for condition=Established crd --all; kubectl create namespace llm-d-optimized-baseline")
    upgrade = "helm upgrade kvfence ./chart -n kvfence --set image.registry=$REGISTRY"
    shell(f"{upgrade} -f chart/examples/llm-d.yaml")
    assert "engine-pods" in shell("kubectl -n llm-d-optimized-baseline get service")
    with pytest.raises(AssertionError, match="go round the router"):
        shell(step("examples/vllm-router.yaml"))
    routed = "s|http://engine:8000|http://vllm-router:8000|; s|expand_addresses: true|pods: http://engine-pods:8000|"
    shell(f"sed -i.old '{routed}' values.yaml")
    shell("kubectl -n kvfence delete deploy/vllm\n" + step("examples/vllm-router.yaml"))
    assert "url: http://vllm-router:8000" in objects_in(shell)["ConfigMap", "kvfence-policy"]["data"]["policy.yaml"]
    shell(f'echo "$VALUES" | {upgrade} -f -', VALUES=json.dumps(EVERY_OPTION))
    assert ("Deployment", "kvfence") in objects_in(shell)
    assert len(shell("kubectl -n kvfence get hpa,pdb,servicemonitor,prometheusrule -o name").split()) == 4
