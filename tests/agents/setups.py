"""How each agent is pointed at a server, with telemetry and updates off. docs/clients.md shows the same settings."""

import json
from dataclasses import dataclass, field

from tests.agents.sample import EDITED, TASK

# The simulated engine does not list this model, so the gateway breaks the special tokens of every family.
MODEL = "my-model"


@dataclass(frozen=True)
class Setup:
    command: list
    variables: dict
    home_files: dict = field(default_factory=dict)


def codex(url, key):
    config = f"""\
model = "{MODEL}"
model_provider = "kvfence"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.kvfence]
name = "kvfence"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
"""
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK]
    return Setup(command, {"OPENAI_API_KEY": key}, {".codex/config.toml": config})


def claude(url, key):
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": key,
        "ANTHROPIC_MODEL": MODEL,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    return Setup(["claude", "--permission-mode", "acceptEdits", "--print", TASK], variables)


def opencode(url, key):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:OPENAI_API_KEY}"},
        "models": {MODEL: {}},
    }
    config = {"model": f"kvfence/{MODEL}", "autoupdate": False, "share": "disabled", "provider": {"kvfence": provider}}
    variables = {"OPENAI_API_KEY": key, "OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_LSP_DOWNLOAD": "1"}
    return Setup(["opencode", "run", TASK], variables, {".config/opencode/opencode.json": json.dumps(config)})


def aider(url, key, edit_format):
    variables = {"OPENAI_API_BASE": f"{url}/v1", "OPENAI_API_KEY": key, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    quiet = ["--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-show-model-warnings"]
    unattended = ["--no-git", "--yes-always", "--edit-format", edit_format, "--message", TASK, EDITED]
    return Setup(["aider", "--model", f"openai/{MODEL}", *quiet, *unattended], variables)
