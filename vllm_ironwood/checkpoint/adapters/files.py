"""Finds an adapter's two files in a folder, a bucket or a repository of the hub. No tensor is read until asked for."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from vllm_ironwood.checkpoint.adapters.config import CONFIG_FILE, SAVE_AGAIN
from vllm_ironwood.checkpoint.headers import DTYPE_NAMES, DTYPES, Header, StoredTensor, read_each, read_headers
from vllm_ironwood.checkpoint.hub import Repository, open_repository
from vllm_ironwood.checkpoint.storage import Folder, Read, Storage
from vllm_ironwood.checkpoint.streamer import open_streamer

SAFETENSORS_FILE = "adapter_model.safetensors"
PICKLE_FILE = "adapter_model.bin"
MOST_CONFIG_BYTES = 1 << 20
MOST_PICKLE_BYTES = 2 << 30  # it is read whole before anything in it can be checked


class NoAdapter(ValueError):
    """There is nothing at the path."""


@dataclass(frozen=True)
class Access:
    """What the caller lends: the hub's settings, and torch's reader, which only the plugin may import."""

    cache_dir: str | None = None
    token: bool | str | None = None
    unpickle: Callable[[bytes], dict[str, np.ndarray]] | None = None


@dataclass(frozen=True)
class AdapterFiles:
    config: bytes
    header: Header
    read: Callable[[], Mapping[str, np.ndarray]]  # all tensors, so the header has to be checked first


@contextmanager
def open_adapter(path: str, access: Access) -> Iterator[AdapterFiles]:
    with _open_storage(path, access) as storage:
        sizes = _file_bytes(storage)
        if CONFIG_FILE not in sizes:
            raise ValueError(f"It holds no {CONFIG_FILE}; give the folder that PEFT's save_pretrained() wrote.")
        config = _read_whole(storage, CONFIG_FILE, sizes, most_bytes=MOST_CONFIG_BYTES)
        if SAFETENSORS_FILE in sizes:
            header = read_headers(storage, {SAFETENSORS_FILE: sizes[SAFETENSORS_FILE]})[SAFETENSORS_FILE]
            yield AdapterFiles(config, header, partial(_read_tensors, storage, header))
        elif PICKLE_FILE in sizes and access.unpickle:
            arrays = access.unpickle(_read_whole(storage, PICKLE_FILE, sizes, most_bytes=MOST_PICKLE_BYTES))
            yield AdapterFiles(config, {name: _describe(array) for name, array in arrays.items()}, lambda: arrays)
        else:
            raise ValueError(f"It holds no {SAFETENSORS_FILE}; {SAVE_AGAIN}.")


def _open_storage(path: str, access: Access) -> AbstractContextManager[Storage]:
    """As in vLLM, a relative path that does not exist is a name on the hub."""
    if "://" in path:
        return open_streamer(path)
    folder = Path(path).expanduser()
    if folder.is_dir():
        return nullcontext(Folder(folder))
    if folder.exists():
        raise ValueError("It is a file; give the folder that holds it.")
    if folder.is_absolute() or path.startswith(".") or len(folder.parts) > 2:
        raise NoAdapter("There is no such folder; give a path on the server, on each of its hosts.")
    try:
        return nullcontext(open_repository(path, cache_dir=access.cache_dir, token=access.token))
    except ValueError as fault:
        raise ValueError(f"It is no folder here, so it must be a name on the Hugging Face hub. {fault}") from None


def _file_bytes(storage: Storage) -> dict[str, int]:
    """A folder is not searched: a wrong path could be a whole disk."""
    if isinstance(storage, Folder):
        paths = (storage.path / file for file in (CONFIG_FILE, SAFETENSORS_FILE, PICKLE_FILE))
        return {path.name: path.stat().st_size for path in paths if path.is_file()}
    cached = _file_bytes(storage.snapshot) if isinstance(storage, Repository) else {}  # offline, it lists only weights
    return cached | storage.file_bytes()


def _read_whole(storage: Storage, file: str, sizes: Mapping[str, int], *, most_bytes: int) -> bytes:
    if sizes[file] > most_bytes:
        raise ValueError(f"{file} has {sizes[file]:,} bytes, and may have {most_bytes:,}; {SAVE_AGAIN}.")
    return read_each(_downloaded(storage, file), {file: sizes[file]})[file]


def _read_tensors(storage: Storage, header: Header) -> dict[str, np.ndarray]:
    reads = {
        name: Read(file, offset_bytes, np.empty(math.prod(shape) * DTYPES[dtype].itemsize, np.uint8))
        for name, (file, offset_bytes, dtype, shape, _) in header.items()
    }
    _downloaded(storage, SAFETENSORS_FILE).read(list(reads.values()))
    return {name: reads[name].out.view(DTYPES[own.dtype]).reshape(own.shape) for name, own in header.items()}


def _downloaded(storage: Storage, file: str) -> Storage:
    return storage.download([file]) if isinstance(storage, Repository) else storage


def _describe(array: np.ndarray) -> StoredTensor:
    return StoredTensor(PICKLE_FILE, 0, DTYPE_NAMES.get(array.dtype, array.dtype.name), array.shape)
