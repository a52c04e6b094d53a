"""Finds and reads the files of a policy, and replaces one so that no reader or writer sees half of it."""

import fcntl
import json
import os
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from kvfence.errors import ConfigError

MAX_FILE_BYTES = 32 * 2**20
MAX_REQUEST_BYTES = 2 * 2**20
_HOW_TO_START = "point --policy or KVFENCE_POLICY at your policy, or write one with `kvfence init --upstream URL`"
LOCK_WAIT_SECONDS = 60


@dataclass(frozen=True, slots=True)
class PolicyFile:
    path: Path
    text: str
    encoding: str = "utf-8"

    def with_text(self, text: str) -> Self:
        return replace(self, text=text)

    def encode(self) -> bytes:
        return self.text.encode(self.encoding)


def read_files(path: Path, if_missing: str = _HOW_TO_START) -> tuple[PolicyFile, ...]:
    try:
        paths = yaml_files_in(path) if path.is_dir() else [path]
        if not paths:
            raise ConfigError(f"{path}: this folder holds no *.yaml or *.yml file; {if_missing}.")
        return tuple(_read(each) for each in paths)
    except FileNotFoundError as error:
        raise ConfigError(f"{error.filename}: no such file or folder; {if_missing}.") from None
    except OSError as error:
        raise ConfigError(f"{error.filename or path}: cannot be read: {error.strerror}.") from None


def yaml_files_in(folder: Path) -> list[Path]:
    """Lists YAML files by name, skipping hidden ones, which belong to an editor or are a ConfigMap's `..data`."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith(".") and not path.is_dir()
    )


def _read(path: Path) -> PolicyFile:
    size = path.stat().st_size
    if not path.is_file():
        raise ConfigError(f"{path}: is a pipe or a device, which cannot be watched; save the policy as a file.")
    if size > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: is over {MAX_FILE_BYTES >> 20} MiB; split it into several files in one folder.")
    data = path.read_bytes()
    encoding = json.detect_encoding(data)  # YAML has the same rule, but PyYAML leaves out its UTF-32.
    try:
        return PolicyFile(path, data.decode(encoding), encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: is not {error.encoding.upper()} text; save the file as UTF-8.") from None


class NamedFiles:
    """The request files that a policy has named, as they were when it was loaded."""

    def __init__(self) -> None:
        self._contents: dict[Path, bytes | str] = {}

    def read(self, path: Path) -> bytes:
        """Returns UTF-8. The message of a `ConfigError` goes on from the file's name."""
        self._contents[path] = content = _request_or_fault(path)
        if isinstance(content, str):
            raise ConfigError(content)
        return content

    def changes(self) -> dict[Path, bytes | str]:
        return {path: now for path, then in self._contents.items() if (now := _request_or_fault(path)) != then}


def _request_or_fault(path: Path) -> bytes | str:
    try:
        if path.stat().st_size > MAX_REQUEST_BYTES:
            return f"is over {MAX_REQUEST_BYTES >> 20} MiB; keep only the opening that tenants have in common"
        if not path.is_file():
            return "is not a plain file; save the request as one"
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).encode()
    except UnicodeError:
        return "is not text; save it as UTF-8"
    except (OSError, ValueError) as error:
        return f"cannot be read ({getattr(error, 'strerror', None) or error}); the path starts at the policy's folder"


class PolicyContents(NamedTuple):
    files: tuple[PolicyFile, ...]
    fault: str | None = None
    """The read error, if `files` is incomplete."""


def read_contents(path: Path) -> PolicyContents:
    try:
        return PolicyContents(read_files(path, if_missing="put the policy back"))
    except ConfigError as error:
        fault = str(error)
    files: list[PolicyFile] = []
    with suppress(OSError):
        for each in yaml_files_in(path):
            with suppress(ConfigError):
                files += read_files(each)
    return PolicyContents(tuple(files), fault)


@contextmanager
def locked(policy: Path) -> Iterator[None]:
    """Locks the folder, which leaves no lock file behind and outlasts the replacing of a file in it."""
    folder = policy if policy.is_dir() else policy.resolve().parent
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _acquire(descriptor, folder)
            yield
        finally:
            os.close(descriptor)
    except OSError as error:
        raise ConfigError(f"{policy}: cannot be edited: {error.strerror}. Edit a copy that you may write.") from None


def save(file: PolicyFile) -> None:
    """Replaces the file that any links lead to, and keeps its mode and, where allowed, its owner."""
    target = file.path.resolve()
    before = target.stat()
    if not before.st_mode & (stat.S_IWUSR | stat.S_IWGRP):
        raise ConfigError(f"{file.path}: is read-only; make it writable, or edit the file that it was made from.")
    descriptor, name = tempfile.mkstemp(prefix=".kvfence-", dir=target.parent)
    try:
        with os.fdopen(descriptor, "wb") as draft:
            draft.write(file.encode())
            draft.flush()
            for owner in ((-1, before.st_gid), (before.st_uid, -1)):
                with suppress(PermissionError):
                    os.fchown(descriptor, *owner)
            os.fchmod(descriptor, stat.S_IMODE(before.st_mode))
            os.fsync(descriptor)
        Path(name).replace(target)
    finally:
        Path(name).unlink(missing_ok=True)


def _acquire(descriptor: int, folder: Path) -> None:
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.02)
    raise ConfigError(f"{folder}: another command has held its lock for {LOCK_WAIT_SECONDS} s; try again when it ends.")
