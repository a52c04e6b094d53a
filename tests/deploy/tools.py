import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
DEPLOY = CHECKOUT / "deploy"


def run_tool(name, *args, **options):
    """Its output. Skips the test where the tool is not installed."""
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
    done = subprocess.run([name, *args], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
