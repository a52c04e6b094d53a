import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
DEPLOY = CHECKOUT / "deploy"
EVERY_OPTION = {
    "imagePullSecrets": [{"name": "pull"}],
    "autoscaling": {"enabled": True},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "policyFiles": {"codex.json": '{"model": "m"}'},
    "secrets": {"databaseUrl": {"name": "pg-app", "key": "uri"}, "redisUrl": {"name": "cache", "key": "url"}},
    "tlsSecret": "tls",
    "env": {"KVFENCE_MAX_BODY_BYTES": 67108864, "KVFENCE_CORS_ORIGINS": "*"},
    "envFrom": [{"secretRef": {"name": "upstream-keys"}}],
    "audit": {"to": "claim", "claim": "logs"},
    "service": {"type": "NodePort", "port": 443, "annotations": {"a": "b"}},
    "podLabels": {"team": "ml"},
    "podAnnotations": {"a": "b"},
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"operator": "Exists"}],
    "priorityClassName": "high",
    "extraVolumes": [{"name": "ca", "configMap": {"name": "ca"}}],
    "extraVolumeMounts": [{"name": "ca", "mountPath": "/etc/ca"}],
    "redis": {"enabled": False},
    "vllm": {"enabled": True, "args": ["--max-model-len", "8192"], "modelsClaim": "models", "nodeSelector": {"a": "b"}},
    "networkPolicy": {
        "clients": [{"podSelector": {}}],
        "engineScrapers": [{"podSelector": {"matchLabels": {"app": "prometheus"}}}],
        "egress": [{"ports": [{"port": 5432}]}],
    },
    "serviceMonitor": {
        "enabled": True,
        "labels": {"release": "prometheus"},
        "bearerKey": {"name": "kvfence", "key": "metrics"},
        "tlsConfig": {"serverName": "llm.example.com"},
    },
    "prometheusRule": {"enabled": True},
}


def copy_source(folder, target):
    """Leaves out the bytecode, whose temporary files come and go while other tests run."""
    return shutil.copytree(folder, target, ignore=shutil.ignore_patterns("__pycache__", ".pytest_cache"))


def run_tool(name, *args, **options):
    """Its output. Skips the test where the tool is not installed."""
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
    done = subprocess.run([name, *args], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
