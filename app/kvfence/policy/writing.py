"""Changes a policy's file so that neither a reader nor another writer sees half of it."""

import fcntl
import os
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvfence.errors import ConfigError
from kvfence.policy.files import PolicyFile

LOCK_WAIT_SECONDS = 60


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
