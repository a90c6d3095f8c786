"""Where a checkpoint's files are, and how ranges of their bytes are read."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

FETCH_AGAIN = "download or copy the checkpoint again"
READ_THREADS = 32  # a network disk is fast only with many reads under way
WEIGHTS_ENDING = re.compile(r"\.(safetensors[^/]*|bin|pt|pth|gguf)$")


class Read(NamedTuple):
    file: str
    offset_bytes: int
    out: np.ndarray  # u8[bytes]


class Storage(Protocol):
    """Files go by their paths within `location`."""

    @property
    def location(self) -> str: ...

    def file_bytes(self) -> dict[str, int]:
        """The size of every file that `is_weights_file`, and perhaps of others. A link to nothing has size 0."""

    def read(self, reads: Sequence[Read]) -> None:
        """Fill every `out`, in parallel."""


def is_weights_file(file: str) -> bool:
    """Weights in any format, or their index. Hidden files are not, such as the ._* that macOS adds to a copy."""
    return bool(WEIGHTS_ENDING.search(file)) and not any(part.startswith(".") for part in file.split("/"))


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def location(self) -> str:
        return str(self.path)

    def file_bytes(self) -> dict[str, int]:
        paths = {str(path.relative_to(self.path)): path for path in self.path.rglob("*")}
        files = {file: path for file, path in paths.items() if is_weights_file(file) and not path.is_dir()}
        return {file: path.stat().st_size if path.exists() else 0 for file, path in files.items()}

    def read(self, reads: Sequence[Read]) -> None:
        with ThreadPoolExecutor(READ_THREADS) as threads:
            list(threads.map(self._read_one, reads))

    def _read_one(self, read: Read) -> None:
        with (self.path / read.file).open("rb") as file:
            file.seek(read.offset_bytes)
            if file.readinto(read.out.data) != len(read.out):
                raise ValueError(f"{file.name} got shorter while it was read; {FETCH_AGAIN}.")
