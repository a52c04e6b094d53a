"""Keeps libraries from loading extras that kvfence does not use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def hidden(*packages: str) -> Iterator[None]:
    """Makes packages look uninstalled, so that a library imported in the block does without them.

    They can be imported again afterwards. One that is loaded already stays, since hiding it would save nothing.
    """
    unloaded = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(unloaded))  # type: ignore[arg-type]  # None makes an import fail.
    try:
        yield
    finally:
        for name in unloaded:
            del sys.modules[name]
