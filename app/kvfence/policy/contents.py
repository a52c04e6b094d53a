"""The policy's files at one moment, even if some of them cannot be read."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvfence.errors import ConfigError
from kvfence.policy.files import PolicyFile, read_files, yaml_files_in


class Contents(NamedTuple):
    files: tuple[PolicyFile, ...]
    fault: str | None = None
    """Why `files` is not all of them."""


def read_contents(path: Path) -> Contents:
    try:
        return Contents(read_files(path))
    except ConfigError as error:
        fault = str(error)
    files: list[PolicyFile] = []
    with suppress(OSError):
        for each in yaml_files_in(path):
            with suppress(ConfigError):
                files += read_files(each)
    return Contents(tuple(files), fault)
