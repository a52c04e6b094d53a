"""Adds the file and the line to a mistake that shows only once something is built from the policy."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kvfence.errors import ConfigError
from kvfence.policy.document import Document, KeyPath
from kvfence.policy.files import PolicyFile


@contextmanager
def naming_the_place(policy: Path, files: Iterable[PolicyFile]) -> Iterator[None]:
    """Such an error opens with its key's dotted path, or with the key and its value.

    One about something that no file holds, such as a missing section, gets the policy's own path.
    """
    try:
        yield
    except ConfigError as error:
        document = Document(files)
        path = max(_paths_opening(str(error), document.data), key=len, default=())
        raise ConfigError(f"{document.locate(path)[0] if path else policy}: {error}") from None


def _paths_opening(message: str, value: object, path: KeyPath = ()) -> Iterator[KeyPath]:
    name = ".".join(map(str, path))
    if path and message.startswith((f"{name} ", f"{name}.")):
        yield path
    if isinstance(value, dict | list):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths_opening(message, inner, (*path, step))
    elif message.startswith(f"{path[-1]} {value} "):
        yield path
