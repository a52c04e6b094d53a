"""What users install runs on its own: outside the checkout, with no extras and no Redis."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions

import pytest

from tests.cli.demo.visitor import MISS_HIT_MISS, cache_statuses, running_demo
from tests.deploy.tools import CHECKOUT, copy_source


def uv(*args, cwd):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *args], cwd=cwd, env=clean_environment(), check=True)


def clean_environment():
    """Without git's variables, which inside a hook would point these commands at the checkout."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    return own | {"GIT_CONFIG_GLOBAL": os.devnull, "UV_PYTHON": sys.executable}


@pytest.fixture
def source(tmp_path):
    """A copy of the project as it stands, committed or not."""
    copy = tmp_path / "source"
    copy_source(CHECKOUT / "app", copy / "app")
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(CHECKOUT / name, copy)
    return copy


def as_wheel(source):
    uv("build", cwd=source)
    [wheel] = (source / "dist").glob("*.whl")
    return wheel


def as_git_url(source):
    identity = ["-c", "user.name=kvfence", "-c", "user.email=kvfence@example.com"]
    for args in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        subprocess.run(["git", *identity, *args], cwd=source, env=clean_environment(), check=True)
    return f"git+{source.as_uri()}"


def files_in(site):
    """The hash of each file of the package, its metadata and its entry points."""
    (installed,) = distributions(name="kvfence", path=[str(site)])
    described = ("METADATA", "entry_points.txt")
    return {str(one): one.hash.value for one in installed.files if one.parts[0] == "kvfence" or one.name in described}


def test_a_wheel_and_a_git_url_install_the_same_files_which_run_the_demo(source, tmp_path):
    venv = tmp_path / "venv"
    shutil.copy(CHECKOUT / "constraints.txt", tmp_path)
    uv("venv", venv, cwd=tmp_path)
    uv("pip", "install", "--python", venv, "-c", "constraints.txt", as_wheel(source), cwd=tmp_path)
    uv("pip", "install", "--no-deps", "--target", "from-git", as_git_url(source), cwd=tmp_path)
    shutil.rmtree(source)
    assert files_in(tmp_path / "from-git") == files_in(next(venv.glob("lib/*/site-packages")))

    with running_demo(command=[venv / "bin" / "kvfence"], cwd=tmp_path, PATH=str(venv / "bin")) as demo:
        assert "Through kvfence" in demo.tour
        assert cache_statuses(demo.paste()) == MISS_HIT_MISS


def test_the_plugin_installs_with_no_dependency_and_registers_with_vllm(tmp_path):
    source, target = copy_source(CHECKOUT / "plugins/vllm", tmp_path / "src"), tmp_path / "site"
    uv("pip", "install", "--target", target, source, cwd=tmp_path)
    (installed,) = distributions(path=[str(target)])
    (entry,) = installed.entry_points
    assert (installed.name, installed.requires, entry.group) == ("kvfence-vllm", None, "vllm.general_plugins")
    program = f"import sys; sys.path.insert(0, {str(target)!r}); from {entry.module} import {entry.attr}"
    subprocess.run([sys.executable, "-I", "-S", "-c", program], check=True)
