"""Times the loader beside a plain read of the same files, and measures the host memory that it holds.

    VLLM_PLUGINS=ironwood python -m benchmarks.loader [index] [read] [load]

`index` lists and plans the 397B from sparse files. `read` is the host's part of a load, and `load` is all of it, on
generated FP8 shards of 3.4 GB under TMPDIR, which must be a disk. Without a TPU, 8 devices are simulated.
"""

import ctypes
import gc
import itertools
import json
import math
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from tabulate import tabulate

from tests.deployments import deploy
from tests.flagship import flagship_config
from vllm_ironwood.checkpoint.file_names import INDEX_FILE
from vllm_ironwood.checkpoint.files import find_contents
from vllm_ironwood.checkpoint.headers import DTYPES
from vllm_ironwood.checkpoint.inventory import as_stored, expected_tensors, find_tensors
from vllm_ironwood.checkpoint.load import load_weights
from vllm_ironwood.checkpoint.parts import Part
from vllm_ironwood.checkpoint.pieces import plan_batches
from vllm_ironwood.checkpoint.read import read_batches
from vllm_ironwood.checkpoint.storage import Folder, Read
from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.devices import find_devices
from vllm_ironwood.specs.config import read_model
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.layout import Layout
from vllm_ironwood.specs.weights import weights_of

RANKS = 8
PUBLISHED_TENSORS = 189_042
LAYER_COUNTS = (2, 8)
REPEATS = 3
BLOCK_BYTES = 2**23


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    held_gb: float  # the rise of the peak resident memory, less the result's bytes on simulated devices


def measure(work: Callable[[], Any]) -> Cost:
    def peak_bytes() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # memory that earlier work left with the allocator would hide some of this work's
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present
    before_bytes = peak_bytes()
    start = time.monotonic()
    cpu_start = time.process_time()
    result = work()
    seconds = time.monotonic() - start
    cpu_seconds = time.process_time() - cpu_start
    arrays = [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]
    shards = [shard for array in arrays for shard in array.addressable_shards]
    buffers = {s.data.unsafe_buffer_pointer(): s.data.nbytes for s in shards if s.device.platform == "cpu"}
    return Cost(seconds, cpu_seconds, (peak_bytes() - before_bytes - sum(buffers.values())) / 1e9)


def small_config(layers: int) -> dict[str, Any]:
    """Experts of the 397B's size, but 32 to a layer. As there, the rest of a layer is about 2% of it."""
    return flagship_config() | {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention", "full_attention"] * (layers // 2),
        "vocab_size": 8192,
        "num_experts": 32,
        "shared_expert_intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }


def tensors_of(config: dict[str, Any]) -> dict[str, Part]:
    model = read_model(config)
    return dict(expected_tensors(model, weights_of(model, Layout(1), with_draft=False, with_kv_scales=False)))


def shard_of(name: str) -> str:
    layer = re.search(r"layers\.(\d+)\.", name)
    return f"model-{int(layer[1]) + 1 if layer else 0:05}.safetensors"


def write_shards(folder: Path, tensors: dict[str, Part], *, sparse: bool) -> None:
    """One to a layer, each in the order that the safetensors library uses: by type, then by name."""
    headers: dict[str, dict[str, Any]] = {}
    sizes: dict[str, int] = {}
    for name, part in sorted(tensors.items(), key=lambda item: ("F8_E4M3" in item[1].dtypes, item[0])):
        file = shard_of(name)
        dtype = part.dtypes[0]
        start = sizes.get(file, 0)
        sizes[file] = start + math.prod(part.shape) * DTYPES[dtype].itemsize
        entry = {"dtype": dtype, "shape": part.shape, "data_offsets": (start, sizes[file])}
        headers.setdefault(file, {})[name] = entry
    noise = np.random.default_rng(0).integers(0x30, 0x40, BLOCK_BYTES, np.uint8)  # ordinary numbers in both types
    for file, header in headers.items():
        text = json.dumps(header).encode()
        with (folder / file).open("wb") as shard:
            shard.write(len(text).to_bytes(8, "little") + text)
            for start in () if sparse else range(0, sizes[file], BLOCK_BYTES):
                shard.write(noise[: sizes[file] - start].data)
            shard.truncate(8 + len(text) + sizes[file])


def describe(folder: Path, config: dict[str, Any], names: Sequence[str], *flags: str) -> tuple[Deployment, Mesh]:
    """Write the config and the index, which may leave the shards of further layers out."""
    (folder / "config.json").write_text(json.dumps(config))
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": {name: shard_of(name) for name in names}}))
    return deploy(serve_config(str(folder), ["-dp", str(RANKS), *flags]), find_devices(RANKS))


def evict(folder: Path) -> None:
    """From the page cache."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def shards_in(folder: Path) -> list[Path]:
    return [folder / file for file in sorted(set(json.loads((folder / INDEX_FILE).read_text())["weight_map"].values()))]


def read_plainly(folder: Path) -> None:
    """As `cat` does: from start to end, into one small buffer, keeping nothing."""
    buffer = bytearray(BLOCK_BYTES)
    for path in shards_in(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def load_folder(folder: Path, deployment: Deployment, mesh: Mesh) -> QwenWeights:
    storage = Folder(folder)
    return load_weights(storage, find_contents(storage).tensors, deployment, mesh, show_progress=False)


def read_for_devices(folder: Path, deployment: Deployment, mesh: Mesh) -> None:
    """`load_folder` without its devices."""
    storage = Folder(folder)
    tensors = find_tensors(find_contents(storage).tensors, deployment.model, deployment.weights)
    for _ in read_batches(storage, tensors, plan_batches(tensors, deployment, mesh)):
        pass


def time_index(folder: Path) -> None:
    tensors = tensors_of(flagship_config())
    unused = [f"mtp.placeholder.{number}.weight" for number in range(PUBLISHED_TENSORS - len(tensors))]
    tensors |= dict.fromkeys(unused, tensors["model.norm.weight"])
    write_shards(folder, tensors, sparse=True)
    deployment, mesh = describe(folder, flagship_config(), list(tensors))
    evict(folder)
    stored = {}
    found = {}
    batches = []
    counts = []

    class Unread(Folder):
        def read(self, reads: Sequence[Read]) -> None:
            counts.append(len(reads))

    def prepare_reads() -> None:
        for _ in read_batches(Unread(folder), found, batches):
            pass

    steps = {
        "read the index and the headers": lambda: stored.update(find_contents(Folder(folder)).tensors),
        "find the formats": lambda: as_stored(deployment.model, stored, with_draft=False),
        "check every tensor": lambda: found.update(find_tensors(stored, deployment.model, deployment.weights)),
        "plan": lambda: batches.extend(plan_batches(found, deployment, mesh)),
        "prepare every read, during the load": prepare_reads,
    }
    rows = [(name, *measure(step)[:2]) for name, step in steps.items()]
    print(tabulate(rows, (f"{len(stored):,} tensors, cold", "seconds", "CPU seconds"), floatfmt=".2f"))
    print(f"{sum(counts):,} reads in {len(batches)} batches\n")


def time_reading(folder: Path) -> None:
    """The sides take turns, so that both meet the same machine."""
    config = small_config(max(LAYER_COUNTS))
    sides = {
        "plain read": partial(read_plainly, folder),
        "loader, host's part": partial(read_for_devices, folder, *describe(folder, config, list(tensors_of(config)))),
    }
    rows = []
    for cache in ("cold", "warm"):
        runs: dict[str, list[Cost]] = {side: [] for side in sides}
        for side in list(sides) * REPEATS:
            if cache == "cold":
                evict(folder)
            runs[side].append(measure(sides[side]))
        costs = {side: Cost(*map(statistics.median, zip(*own, strict=True))) for side, own in runs.items()}
        rows += [(side, cache, *cost, cost.seconds / costs["plain read"].seconds) for side, cost in costs.items()]
    title = f"{sum(path.stat().st_size for path in shards_in(folder)) / 1e9:.2f} GB"
    print(tabulate(rows, (title, "page cache", "seconds", "CPU seconds", "held, GB", "ratio"), floatfmt=".2f"), "\n")


def time_loading(folder: Path) -> None:
    """Each load compiles its own programs, as a server's does."""
    rows = []
    for precision, layers in itertools.product(("checkpoint", "balanced"), LAYER_COUNTS):
        config = small_config(layers)
        deployment, mesh = describe(
            folder, config, list(tensors_of(config)), "--additional-config.precision", precision
        )
        evict(folder)
        plain = measure(partial(read_plainly, folder))
        evict(folder)
        jax.clear_caches()
        cost = measure(partial(load_folder, folder, deployment, mesh))
        size_gb = sum(path.stat().st_size for path in shards_in(folder)) / 1e9
        rows.append((precision, layers, size_gb, *cost, *plain[:2], cost.seconds / plain.seconds))
    headers = ("whole load, cold", "layers", "GB", "seconds", "CPU s", "held, GB", "plain read, s", "CPU s", "ratio")
    print(tabulate(rows, headers, floatfmt=".2f"))


def main() -> None:
    chosen = set(sys.argv[1:] or ("index", "read", "load"))
    if unknown := chosen - {"index", "read", "load"}:
        sys.exit(f"There is no part {unknown.pop()!r}; choose from index, read and load.")
    with tempfile.TemporaryDirectory() as sparse, tempfile.TemporaryDirectory() as full:
        if "index" in chosen:
            time_index(Path(sparse))
        if chosen & {"read", "load"}:
            write_shards(Path(full), tensors_of(small_config(max(LAYER_COUNTS))), sparse=False)
        if "read" in chosen:
            time_reading(Path(full))
        if "load" in chosen:
            time_loading(Path(full))


if __name__ == "__main__":
    main()
