"""Installs the other contenders, each once, in this virtual environment's folder."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PEERS = Path(sys.prefix, "peers")
RELEASE = "bdb189e93d0ca5c3128932f2ebdf26fef1c8c812"
# With later releases of its server library, Portkey answers every stream with a 500.
PORTKEY = ("@portkey-ai/gateway@1.15.2", "@hono/node-server@1.13.8", "@hono/node-ws@1.2.0")
LITELLM = "litellm[proxy]==1.108.22"
VLLM_ROUTER = "vllm-router==0.1.17"
ISOLATED = ("env", "-u", "PYTHONPATH", "-u", "PYTHONHOME", "PYTHONSAFEPATH=1")
"""Under this command, a Python program and its children import only what their own environment holds."""
_CHECKOUT = Path(__file__).parents[2]


def release_python():
    """The release comes from this checkout's history, with the versions of its dependencies that it was tested on."""

    def install(folder):
        with tempfile.NamedTemporaryFile() as constraints:
            subprocess.run(["git", "show", f"{RELEASE}:constraints.txt"], cwd=_CHECKOUT, stdout=constraints, check=True)
            _pip_install(folder, f"kvfence @ git+{_CHECKOUT.as_uri()}@{RELEASE}", "--constraint", constraints.name)

    return installed("release", RELEASE, install) / "bin/python"


def portkey_script():
    def install(folder):
        quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        subprocess.run(["npm", "install", "--prefix", folder, *quiet, *PORTKEY], check=True)

    return installed("portkey", " ".join(PORTKEY), install) / "node_modules/@portkey-ai/gateway/build/start-server.js"


def python_program(name, requirement):
    return installed(name, requirement, lambda folder: _pip_install(folder, requirement)) / "bin" / name


def installed(name, version, install):
    """Returns the peer's folder. One that holds another version, or an unfinished install, is replaced."""
    folder = PEERS / name
    stamp = folder / "installed-version"
    if not (stamp.exists() and stamp.read_text() == version):
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        install(folder)
        stamp.write_text(version)
    return folder


def _pip_install(folder, *arguments):
    uv = [*ISOLATED, sys.executable, "-m", "uv"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    subprocess.run(
        [*uv, "pip", "install", "--compile-bytecode", "--python", folder / "bin/python", *arguments], check=True
    )
