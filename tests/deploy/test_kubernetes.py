"""The guide's steps against a real API server. It has no node, so the test itself starts the pods' processes."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
import trustme

from tests.deploy.tools import CHECKOUT, DEPLOY
from tests.support.redis import free_port

GUIDE = re.findall(r"(?ms)^```sh\n(.*?)^```", (CHECKOUT / "docs/deployment.md").read_text())
pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("kube-apiserver", "etcd", "kubectl"))), reason="needs kube-apiserver, etcd and kubectl"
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


def container_of(objects, name, root):
    """Writes the pod's volumes under `root`, and returns its container with every path moved there."""
    pod = objects["Deployment", name]["spec"]["template"]["spec"]
    (container,), volumes = pod["containers"], {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        (folder := Path(root + mount["mountPath"])).mkdir(parents=True)
        volume = volumes[mount["name"]]
        if "configMap" in volume:
            for file, text in objects["ConfigMap", volume["configMap"]["name"]]["data"].items():
                (folder / file).write_text(text.replace("engine:8000", f"127.0.0.1:{free_port()}"))
        elif "secret" in volume:
            for file, data in objects["Secret", volume["secret"]["secretName"]]["data"].items():
                (folder / file).write_bytes(base64.b64decode(data))
    return json.loads(re.sub(r'"(/etc/|/run/)', rf'"{root}\1', json.dumps(container)))


@pytest.mark.timeout(300)
def test_the_guide_works_on_a_new_cluster_and_again_and_the_probes_pass_with_tls(shell, postgres, tmp_path):
    shell(step("./make-secrets"))
    for commands in (step("apply -k"), step("secret tls"), "touch secrets/previous", step("apply -k")):
        shell(commands, DATABASE_URL=postgres.new_database())
    shell("rm secrets/previous\n" + step("apply -k"), DATABASE_URL=postgres.new_database())
    listed = json.loads(shell("kubectl -n kvfence get deploy,secret,configmap,service -o json"))["items"]
    objects = {(one["kind"], one["metadata"]["name"]): one for one in listed}
    assert ("previous" in objects["Secret", "kvfence"]["data"], ("Service", "vllm") in objects) == (False, False)

    redis, gateway = (container_of(objects, name, f"{tmp_path}/{name}") for name in ("kvfence-redis", "kvfence"))
    redis_port, port, admin_port = (free_port() for _ in range(3))
    variables = {one["name"]: one["value"] for one in gateway["env"] if "value" in one}
    variables |= {"KVFENCE_LISTEN": f"127.0.0.1:{port}", "KVFENCE_ADMIN_LISTEN": f"127.0.0.1:{admin_port}"}
    variables |= {"KVFENCE_POLICY": f"{tmp_path}/kvfence/etc/kvfence", "PATH": os.environ["PATH"]}
    url = Path(variables["KVFENCE_REDIS_URL_FILE"])
    url.write_text(url.read_text().replace("kvfence-redis:6379", f"127.0.0.1:{redis_port}"))
    with ExitStack() as pods:
        pods.enter_context(running(*redis["args"], "--bind", "127.0.0.1", "--port", str(redis_port), cwd=tmp_path))
        pods.enter_context(running(sys.executable, "-m", "kvfence", "serve", env=variables))
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            wait_for(gateway[probe]["exec"]["command"], env=variables)
        wait_for(["kvfence", "tenant", "add", "acme"], env=variables)
        wait_for(["kvfence", "key", "new", "acme"], env=variables)
        wait_for(["kvfence", "erase", "acme"], env=variables)
        assert "acme" not in (Path(variables["KVFENCE_POLICY"]) / "policy.yaml").read_text()
        assert httpx.get(f"https://127.0.0.1:{port}/v1/models", verify=False).status_code == 401
