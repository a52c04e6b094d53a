"""Runs the Dockerfile's steps without an engine, with a temporary folder in place of /opt, /etc and /var."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from tests.deploy.tools import CHECKOUT, copy_source
from tests.support.redis import free_port


def stages(root):
    text = (CHECKOUT / "Dockerfile").read_text().replace("\\\n", "").replace("/var/", f"{root}/var/")
    for stage in text.replace("/opt/", f"{root}/opt/").replace("/etc/", f"{root}/etc/").split("FROM ")[1:]:
        instructions = defaultdict(list)
        for line in stage.splitlines():
            name, _, rest = line.partition(" ")
            instructions[name].append(rest)
        yield instructions


def link_dependencies(pip, folder):
    """uv links what pyproject.toml declares from its cache. Fetching and unpacking it would be most of pip's time."""
    install = ["pip", "install", "--python", Path(pip).with_name("python"), "-r", "pyproject.toml"]
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *install, "-c", "constraints.txt"], cwd=folder, check=True)


def build(stage, folder):
    allowed = (CHECKOUT / ".dockerignore").read_text().splitlines()
    folder.mkdir()
    for *sources, target in map(str.split, stage["COPY"]):
        for source in sources:
            assert f"!{source}" in allowed
            (copy_source if (CHECKOUT / source).is_dir() else shutil.copy)(CHECKOUT / source, folder / target)
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "EXTRAS": ""}
    for step in stage["RUN"]:
        command = step.partition(" ")[2] if step.startswith("--mount") else step
        if (program := command.split()[0]).endswith("/pip"):
            link_dependencies(program, folder)
        subprocess.run(command, shell=True, cwd=folder, env=os.environ | environment, check=True)
    shutil.rmtree(folder)


def test_the_images_steps_give_a_healthy_gateway(tmp_path):
    building, final = stages(tmp_path)
    build(building, tmp_path / "src")
    environment = dict(pair.split("=", 1) for pair in shlex.split(final["ENV"][0].replace("$PATH", os.defpath)))
    environment["KVFENCE_LISTEN"] = f"127.0.0.1:{free_port()}"
    policy = Path(environment["KVFENCE_POLICY"]) / "policy.yaml"
    policy.parent.mkdir(parents=True)
    health_check = json.loads(final["HEALTHCHECK"][0].partition(" CMD ")[2])
    command = json.loads(final["ENTRYPOINT"][0]) + json.loads(final["CMD"][0])

    def is_healthy():
        return subprocess.run(health_check, env=environment, capture_output=True, check=False).returncode == 0

    assert not is_healthy()
    with socket.socket() as engine:
        engine.bind(("127.0.0.1", 0))
        policy.write_text(json.dumps({"upstreams": {"main": {"url": f"http://127.0.0.1:{engine.getsockname()[1]}"}}}))
        with subprocess.Popen(command, cwd=tmp_path, env=environment) as gateway:
            try:
                while not is_healthy():
                    assert gateway.poll() is None
                    time.sleep(0.2)
            finally:
                gateway.terminate()
    assert gateway.returncode == 0
    assert (Path(final["VOLUME"][0]) / "state" / "secret").exists()
