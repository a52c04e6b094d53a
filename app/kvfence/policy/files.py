"""Finds the files of a policy, and reads them as text."""

import codecs
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from kvfence.errors import ConfigError

MAX_FILE_BYTES = 32 * 2**20
_HOW_TO_START = "point --policy or KVFENCE_POLICY at your policy, or write one with `kvfence init --upstream URL`"
# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


@dataclass(frozen=True, slots=True)
class PolicyFile:
    path: Path
    text: str
    bom: bytes = b""
    encoding: str = "utf-8"

    def with_text(self, text: str) -> Self:
        return replace(self, text=text)

    def encode(self) -> bytes:
        return self.bom + self.text.encode(self.encoding)


def read_files(path: Path) -> tuple[PolicyFile, ...]:
    try:
        paths = yaml_files_in(path) if path.is_dir() else [path]
        if not paths:
            raise ConfigError(f"{path}: this folder holds no *.yaml or *.yml file; {_HOW_TO_START}.")
        return tuple(_read(each) for each in paths)
    except FileNotFoundError as error:
        raise ConfigError(f"{error.filename}: no such file or folder; {_HOW_TO_START}.") from None
    except OSError as error:
        raise ConfigError(f"{error.filename or path}: cannot be read: {error.strerror}.") from None


def yaml_files_in(folder: Path) -> list[Path]:
    """In the order of their names. Hidden ones are an editor's, or a ConfigMap's `..data`."""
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
    bom, encoding = next(((bom, name) for bom, name in _BOMS if data.startswith(bom)), (b"", "utf-8"))
    data = data.removeprefix(bom)
    try:
        return PolicyFile(path, data.decode(encoding), bom, encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: is not {encoding.upper()} text; save the file as UTF-8.") from None
