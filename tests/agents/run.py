"""Starts the driver in a network namespace that has only loopback, and reads what it leaves."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
# The user namespace spares the need for root, and the process namespace ends whatever an agent leaves running.
UNSHARE = ["unshare", "--net", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]


@dataclass(frozen=True)
class Run:
    folder: Path
    status: int

    @property
    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.glob("project/*.py")}

    @property
    def received(self):
        return json.loads((self.folder / "received.json").read_text())

    @property
    def audited(self):
        records = map(json.loads, (self.folder / "audit.jsonl").read_text().splitlines())
        return [record for record in records if record["event"] == "request"]


def run_isolated(name, way, folder):
    """`way` is "direct", "gateway" or "capture". What the agent prints goes to pytest, which shows it on a failure."""
    folder.mkdir()
    # The driver gets no other variable, so that no key or proxy setting of the developer's can come into play.
    variables = {
        "PATH": os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"]),
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "KVFENCE_TEST_AGENTS": Path(os.environ["KVFENCE_TEST_AGENTS"]).resolve(),
    }
    command = [*UNSHARE, sys.executable, "-m", "tests.agents.driver", name, way, folder]
    return Run(folder, subprocess.run(command, cwd=ROOT, env=variables).returncode)
