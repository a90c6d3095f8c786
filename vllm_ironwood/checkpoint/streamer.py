"""Buckets, through the Run:ai Model Streamer. It is an optional dependency, so it is imported when it is used."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_ironwood.checkpoint.storage import Folder, Read

BACKENDS = {"gs": "gcs", "s3": "s3", "az": "azure"}  # by scheme; each is a package of its own
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.py"]  # the configs, the tokenizer and the chat template


@dataclass(frozen=True)
class Streamer:
    """Reads ranges that we choose. vLLM's use of it yields whole files, in their order, through a 40 GB buffer."""

    location: str
    client: Any

    def file_bytes(self) -> dict[str, int]:
        if "://" not in self.location:
            return Folder(Path(self.location)).file_bytes()
        with _naming_faults(self.location):
            files = self.client.list_files(self.location + "/")
        return {path.removeprefix(self.location + "/"): size for path, size in files}

    def read(self, reads: Sequence[Read]) -> None:
        from runai_model_streamer import FileChunks

        by_file: dict[str, list[Read]] = {}
        for read in reads:
            if len(read.out):
                by_file.setdefault(read.file, []).append(read)
        groups = list(by_file.values())
        requests = [
            FileChunks(
                number, f"{self.location}/{file}", [read.offset_bytes for read in own], [len(read.out) for read in own]
            )
            for number, (file, own) in enumerate(by_file.items())
        ]
        with _naming_faults(self.location):
            self.client.stream_files(requests, owned=False)
            for number, index, chunk in self.client.get_chunks():
                groups[number][index].out[:] = chunk.numpy()[0]


@contextlib.contextmanager
def open_streamer(location: str) -> Iterator[Streamer]:
    """`location` is a bucket's URL, or a folder."""
    check_installed(location)
    from runai_model_streamer import FileStreamer

    with FileStreamer() as client:
        yield Streamer(location.rstrip("/"), client)


def copy_small_files(url: str, folder: Path) -> list[str]:
    """Make `folder` hold what the bucket does, the weights aside, and return the files' names.

    Every API server does this as it starts, while others read the folder. So a file is only ever replaced whole.
    """
    check_installed(url)
    from runai_model_streamer import pull_files

    before = _files_in(folder)
    with tempfile.TemporaryDirectory(dir=folder.parent) as fresh:
        with _naming_faults(url):
            pull_files(url.rstrip("/") + "/", fresh, allow_pattern=SMALL_FILES)
        names = _files_in(Path(fresh))
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Path(fresh, name).replace(folder / name)
    for name in before - names:
        (folder / name).unlink(missing_ok=True)
    return sorted(names)


def check_installed(location: str) -> None:
    scheme, is_url, _ = location.partition("://")
    if is_url and scheme not in BACKENDS:
        raise ValueError(f"Cannot stream from {location}; start it with gs://, s3:// or az://.")
    backend = BACKENDS[scheme] if is_url else None
    if not find_spec("runai_model_streamer") or (backend and not find_spec(f"runai_model_streamer_{backend}")):
        wanted = (
            f"runai-model-streamer[{backend}]" if backend in ("s3", "azure") else "this package with its [gcs] extra"
        )
        raise ValueError(f"Streaming from {location} needs the Run:ai Model Streamer; install {wanted}.")


def _files_in(folder: Path) -> set[str]:
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@contextlib.contextmanager
def _naming_faults(location: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each cloud's client has types of its own
        raise ValueError(
            f"Cannot read {location}; check the path, and that this host's credentials may list and read it. "
            f"The streamer said: {error}"
        ) from None
