"""What decides a compiled program, worked out without tracing it: tracing takes a good part of a first start."""

import functools
import hashlib
import os
import platform
from importlib import metadata
from pathlib import Path

import jax
from jax.sharding import Mesh

from vllm_ironwood.costs.memory import MemoryPlan
from vllm_ironwood.specs import Deployment

TRACING_SETTINGS = ("jax_default_matmul_precision", "jax_enable_x64", "jax_threefry_partitionable")


def subject(deployment: Deployment, mesh: Mesh, memory: MemoryPlan) -> dict[str, str]:
    """What the programs are for. A described topology gives the same as the real one."""
    devices = [
        (device.device_kind, device.id, *((*device.coords, device.core_on_chip) if device.platform == "tpu" else ()))
        for device in mesh.devices.flat
    ]
    return {
        "deployment": repr(deployment) + (", with scaled pages" if deployment.scales_pages else ""),
        "pools": f"{memory.pages} pages, {memory.state_slots} slots",
        "mesh": f"{dict(mesh.shape)} of {devices}",
    }


def toolchain(mesh: Mesh) -> dict[str, str]:
    """What builds them."""
    on_tpu = mesh.devices.flat[0].platform == "tpu"
    packages = ("vllm-ironwood", "jax", "jaxlib", *["libtpu"] * on_tpu)
    return {
        **{package: metadata.version(package) for package in packages},
        "source": _source_digest(),
        **{name: " ".join(os.environ.get(name, "").split()) for name in ("XLA_FLAGS", *["LIBTPU_INIT_ARGS"] * on_tpu)},
        **{name: str(getattr(jax.config, name)) for name in TRACING_SETTINGS},
        **({} if on_tpu else {"processor": _processor_digest()}),
    }


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@functools.cache
def _source_digest() -> str:
    """Two checkouts may share a version number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest(b"\0".join(file.read_bytes() for file in files))


def _processor_digest() -> str:
    """A CPU's programs use every instruction set that it has."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else [platform.platform()]
    return digest(next((line for line in lines if line.startswith(("flags", "Features"))), lines[0]).encode())
