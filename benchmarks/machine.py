"""The devices that benchmarks compile for: this host's if it is an Ironwood, or else a description of one."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax._src import hardware_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vllm_ironwood.compilation.topology import compile_only_devices
from vllm_ironwood.parallel.mesh import make_mesh
from vllm_ironwood.specs.chip import ONE_HOST


def has_ironwood() -> bool:
    """Asks the PCI bus, because asking JAX would load libtpu before its flags are set."""
    _, version = hardware_utils.num_available_tpu_chips_and_device_id()
    return version == hardware_utils.TpuVersion.tpu7x and os.environ.get("JAX_PLATFORMS") != "cpu"


@functools.cache
def prepare_compiler() -> Path:
    """Make libtpu dump its schedules, and return where. Call it before JAX first looks for devices."""
    folder = Path(tempfile.mkdtemp(prefix="schedule-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ["LIBTPU_INIT_ARGS"] = (
        f"{os.environ.get('LIBTPU_INIT_ARGS', '')} --xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true "
        "--xla_jf_dump_llo_pass_label_regex=^(packed-bundles-post-ra|pre-delay.*)$"
    )
    jax.config.update("jax_enable_compilation_cache", False)  # a cached program leaves no dump
    if not has_ironwood():
        jax.config.update("jax_platforms", "cpu")
    return folder


@functools.cache
def ironwood_mesh(devices: int) -> Mesh:
    prepare_compiler()
    host = jax.local_devices() if has_ironwood() else compile_only_devices(ONE_HOST)
    return make_mesh(host, dp=devices, tp=1)


def place(arguments: Any) -> Any:
    """Shapes with shardings: on one device, unless some are sharded already, and then on all of their devices."""

    def sharding_of(leaf: Any) -> Any:
        return leaf.sharding if isinstance(leaf, jax.ShapeDtypeStruct) else None

    meshes = (sharding.mesh for sharding in map(sharding_of, jax.tree.leaves(arguments)) if sharding)
    whole = NamedSharding(next(meshes, ironwood_mesh(1)), PartitionSpec())
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding_of(leaf) or whole), arguments
    )
