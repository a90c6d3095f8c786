"""Models on the Hugging Face hub. Their headers can be read before any weight is downloaded."""

import contextlib
import glob
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub
import numpy as np
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, httpx

from vllm_ironwood.checkpoint.storage import Folder, Read

REQUEST_THREADS = 8  # as many as the hub's client downloads with
HUB_FAULTS = (httpx.HTTPError, OSError, errors.RevisionResolutionError)


@dataclass(frozen=True)
class Repository:
    """One commit of a model. Files that the cache holds are read there, and others by ranges, which are not kept."""

    location: str
    model: str
    commit: str
    sizes: dict[str, int]
    snapshot: Folder
    cache_dir: Path
    token: bool | str | None = field(repr=False)

    def file_bytes(self) -> dict[str, int]:
        return self.sizes

    def read(self, reads: Sequence[Read]) -> None:
        cached = {file for file in {read.file for read in reads} if self._is_cached(file)}
        self.snapshot.read([read for read in reads if read.file in cached])
        remote = [read for read in reads if read.file not in cached and len(read.out)]
        with _naming_faults(self.model), ThreadPoolExecutor(REQUEST_THREADS) as threads:
            list(threads.map(self._fetch, remote))

    def download(self, files: Sequence[str]) -> Folder:
        """Bring `files` into the cache. The folder also holds whatever was there before."""
        if wanted := [glob.escape(file) for file in files if not self._is_cached(file)]:
            with _naming_faults(self.model):
                huggingface_hub.snapshot_download(
                    self.model, revision=self.commit, cache_dir=self.cache_dir, token=self.token, allow_patterns=wanted
                )
        return self.snapshot

    def _is_cached(self, file: str) -> bool:
        return (self.snapshot.path / file).is_file()

    def _fetch(self, read: Read) -> None:
        url = huggingface_hub.hf_hub_url(self.model, read.file, revision=self.commit)
        span = f"{read.offset_bytes}-{read.offset_bytes + len(read.out) - 1}"
        headers = build_hf_headers(token=self.token) | {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
            hf_raise_for_status(response)
            size = self.sizes[read.file]
            if response.status_code == httpx.codes.PARTIAL_CONTENT:
                is_as_asked = response.headers.get("Content-Range") in (f"bytes {span}/{size}", f"bytes {span}/*")
                skip_bytes = 0
            else:  # a mirror may ignore the range, and send the file from its start
                is_as_asked = response.headers.get("Content-Length") in (str(size), None)
                skip_bytes = read.offset_bytes
            if not is_as_asked:
                raise OSError(f"The server sent neither bytes {span} of {read.file} nor the whole file.")
            _fill(read, response.iter_bytes(), skip_bytes=skip_bytes)


def open_repository(
    model: str, *, revision: str | None = None, cache_dir: str | None = None, token: bool | str | None = None
) -> Repository:
    """If the hub cannot list the files, the repository is what the cache holds of it."""
    api = huggingface_hub.HfApi(token=token)
    cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser().resolve()
    with _naming_faults(model):
        try:
            pinned = api.resolve_revision(model, revision=revision, cache_dir=cache)
        except errors.HfHubHTTPError as refusal:  # such as a private model that was downloaded with another's token
            try:
                pinned = api.resolve_revision(model, revision=revision, cache_dir=cache, local_files_only=True)
            except errors.RevisionResolutionError:
                raise refusal from None
        commit = pinned.resolved
        snapshot = Folder(cache / repo_folder_name(repo_id=model, repo_type="model") / "snapshots" / commit)
        try:
            if snapshot.file_bytes():  # the listing retries a hub that is down for long, so ask once first
                api.model_info(model, revision=commit, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            entries = api.list_repo_tree(model, revision=commit, recursive=True)
            sizes = {entry.path: entry.size for entry in entries if isinstance(entry, huggingface_hub.RepoFile)}
            location = model
        except HUB_FAULTS:
            if not snapshot.path.is_dir():
                raise
            sizes = snapshot.file_bytes()
            location = f"The offline copy of {model}"
    return Repository(location, model, commit, sizes, snapshot, cache, token)


def _fill(read: Read, chunks: Iterator[bytes], *, skip_bytes: int) -> None:
    """Take no more chunks than `read` needs."""
    body = bytearray()
    for chunk in chunks:
        body += chunk[skip_bytes:]
        skip_bytes = max(0, skip_bytes - len(chunk))
        if len(body) > len(read.out):
            break
    if len(body) < len(read.out):
        raise OSError(f"The server sent too few bytes of {read.file}.")
    read.out[:] = np.frombuffer(body, np.uint8, len(read.out))


@contextlib.contextmanager
def _naming_faults(model: str) -> Iterator[None]:
    try:
        yield
    except HUB_FAULTS as error:
        raise ValueError(
            f"Cannot get {model} from the Hugging Face hub; check the name, --revision, the token, the connection "
            f"and the cache's disk. The cause: {error}"
        ) from None
