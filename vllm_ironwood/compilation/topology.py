"""TPU devices that compile and cannot run, so that no TPU is needed."""

import os
from importlib.util import find_spec

import jax
from jax.experimental import topologies

from vllm_ironwood.specs import ONE_HOST

LAUNCH_BARRIER = "--xla_tpu_use_enhanced_launch_barrier"


def compile_only_devices(topology: str) -> list[jax.Device]:
    """`topology` is a chip and a grid of them, such as tpu7x:2x2x1."""
    if find_spec("libtpu") is None:
        raise ValueError("Compiling for a TPU needs libtpu; install this package with its [tpu] extra.")
    # libtpu would otherwise ask a metadata server for these, and lock out other processes.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "tpu7x-8")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    # JAX adds this by itself on a TPU host, and programs that are built ahead must be built alike.
    if LAUNCH_BARRIER not in (flags := os.environ.get("LIBTPU_INIT_ARGS", "")):
        os.environ["LIBTPU_INIT_ARGS"] = f"{flags} {LAUNCH_BARRIER}=true"
    try:
        return list(topologies.get_topology_desc(topology, "tpu").devices)
    except jax.errors.JaxRuntimeError as error:
        raise ValueError(f"libtpu knows no topology {topology!r}; one Ironwood host is {ONE_HOST}.") from error
