import json
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from kvfence.cli.arguments import DEFAULT_POLICY
from kvfence.errors import ConfigError

_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_MAX_WAIT_SECONDS = 3600


def capture(
    name: Annotated[str, Argument(metavar="NAME", help="The prefix's name, and its file's.")],
    policy: Annotated[Path, Option(envvar="KVFENCE_POLICY", help="A YAML file, or a folder of them.")] = DEFAULT_POLICY,
    port: Annotated[int, Option(min=0, max=65535, help="The port on 127.0.0.1.", show_default="a free one")] = 0,
    model: Annotated[str | None, Option(help="Pass over requests for any other model.")] = None,
    wait: Annotated[int, Option(min=1, max=_MAX_WAIT_SECONDS, help="The most seconds to listen.")] = 300,
    settle: Annotated[
        int | None,
        Option(
            min=0,
            max=_MAX_WAIT_SECONDS,
            help="Seconds to wait for a request with a longer opening.",
            show_default="2, or 15 after a request with no tools",
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Record the system text and tools that your client sends, as a file that the policy can publish."""
    from kvfence.cli.capture import review
    from kvfence.cli.capture.recorder import Recorder, record

    if not _FILE_NAME.fullmatch(name):
        raise ConfigError("NAME must be 1 to 64 letters, digits, dots, dashes or underscores, such as codex.")
    if not policy.exists():
        raise ConfigError(f"{policy}: no such file or folder. Point --policy or KVFENCE_POLICY at your policy.")
    relative = f"prefixes/{name}.json"
    file = (policy if policy.is_dir() else policy.parent) / relative
    if file.exists() and not force:
        raise _exists(file)
    opening = record(Recorder(model, settle), port, wait)
    echo(review.describe(opening, review.local_signs()), err=True)
    _write(file, json.dumps(opening.body, indent=2, ensure_ascii=False) + "\n", force)
    echo(f"\nWrote {file}. It is public once the policy has this entry:\n", err=True)
    echo(f'public_prefixes:\n  "{name}":\n    route: {opening.route}\n    request: {relative}')


def _write(file: Path, text: str, force: bool) -> None:
    """A gateway may be reading the file that is replaced, so it must never see half of it."""
    from kvfence.policy.files import MAX_REQUEST_BYTES, PolicyFile, save

    if len(text.encode()) > MAX_REQUEST_BYTES:
        raise ConfigError(f"The opening is over the {MAX_REQUEST_BYTES >> 20} MiB that a policy takes. Send less.")
    try:
        file.parent.mkdir(exist_ok=True)
        if file.exists():
            if not force:
                raise _exists(file)
            return save(PolicyFile(file, text))
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise ConfigError(f"{file} cannot be written ({error.strerror}). Give a --policy that you may write.") from None


def _exists(file: Path) -> ConfigError:
    return ConfigError(f"{file} exists, and was not changed. Choose another name, or add --force to replace it.")
