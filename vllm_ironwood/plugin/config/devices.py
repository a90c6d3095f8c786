"""Finds the devices to serve on."""

import multiprocessing
import os

import jax
from jax._src.hardware_utils import num_available_tpu_chips_and_device_id
from jax._src.xla_bridge import backends_are_initialized
from vllm import envs

from vllm_ironwood.costs.memory import MemoryPlan, gib


def find_devices(wanted: int | None, *, hosts: int = 1) -> list[jax.Device]:
    """The TPU devices of all hosts or, without any, `wanted` simulated ones on their CPUs."""
    if wanted and wanted % hosts:
        raise ValueError(f"Cannot spread {wanted} devices over {hosts} hosts; make DP x TP a multiple of --nnodes.")
    # If JAX is already running in this process its devices are fixed, and the mesh says if they are too few.
    if not backends_are_initialized():
        own = (wanted or hosts) // hosts
        jax.config.update("jax_num_cpu_devices", own if hosts > 1 else max(own, jax.config.jax_num_cpu_devices))
    devices = jax.devices()
    chips, _ = num_available_tpu_chips_and_device_id()
    if chips and devices[0].platform != "tpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        raise ValueError(
            f"This host has {chips} TPU chips, and JAX cannot use them. Install this package with its [tpu] extra, "
            "or set JAX_PLATFORMS=cpu to simulate devices."
        )
    if jax.process_count() != hosts:
        raise ValueError(
            f"This slice has {jax.process_count()} host(s); serve on each, with that number as --nnodes. "
            "`ironwood doctor` needs a slice of one host."
        )
    if hosts > 1 and wanted and wanted != len(devices):
        raise ValueError(f"These hosts have {len(devices)} devices; make DP x TP equal to that, or give neither.")
    return devices


def avoid_forking_jax() -> None:
    """vLLM forks its engine by default, and a fork of a process in which JAX is running deadlocks."""
    if backends_are_initialized():
        if (
            jax.default_backend() == "tpu"
            and envs.VLLM_ENABLE_V1_MULTIPROCESSING
            and not multiprocessing.parent_process()
        ):
            raise ValueError(
                "This process has used JAX and now holds the TPU, so an engine process could not have it. "
                "Create LLM() first, or set VLLM_ENABLE_V1_MULTIPROCESSING=0."
            )
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"


def check_free_memory(devices: list[jax.Device], plan: MemoryPlan) -> None:
    """The plan is made from the chip's published size. Stop if a real device has less to give."""
    for device in devices:
        stats = device.memory_stats()
        if stats and (free_bytes := stats["bytes_limit"] - stats["bytes_in_use"]) < plan.total_bytes:
            raise ValueError(
                f"{device} has {gib(free_bytes)} free and needs {plan}. "
                "Stop whatever else uses it, or lower --gpu-memory-utilization."
            )
