"""The collectives. Their inputs are small integers, so any order of adding gives the same result."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vllm_ironwood.costs.collectives import DEVICE_COUNTS, least_link_bytes
from vllm_ironwood.doctor.noise import PERIOD, Noise
from vllm_ironwood.doctor.trial import Trial, floor_seconds
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.kernels.select import Kernels
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.parallel.rank import IN_RANK
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.tiles import PACKED_ROWS

LARGEST_SUM = 255  # bfloat16 holds every integer up to here
MOST_ROWS = 65536  # on all devices together


def scatter_axes(deployment: Deployment) -> list[tuple[str, ...]]:
    """Those over which the deployment runs the reduce-scatter."""
    layout = deployment.layout
    all_by_all_to_all = layout.devices > DEVICE_COUNTS[-1] and deployment.uses_kernel("all_to_all")
    from_experts = deployment.model.experts and layout.shards_tokens and layout.devices > 1 and not all_by_all_to_all
    return [ALL_AXES] * bool(from_experts) + [IN_RANK] * (layout.tp > 1)


def reduce_scatter_trial(deployment: Deployment, workload: Workload) -> Trial:
    devices = deployment.devices
    rows = min(workload.micro_batch(deployment)[1], max(MOST_ROWS // devices**2, PACKED_ROWS))
    x = _terms(deployment, devices * rows)
    floor = _floor(deployment, shard_bytes=x.nbytes // devices**2)
    call = partial(_reduce_scatter, each_axes=scatter_axes(deployment))
    return Trial(call=call, inputs={"x": x}, split=True, limit=0.0, floor_seconds=floor)


def all_reduce_trial(deployment: Deployment, workload: Workload) -> Trial:
    x = _terms(deployment, min(workload.bucket, (deployment.devices - 1) * PACKED_ROWS))
    floor = 2 * _floor(deployment, shard_bytes=x.nbytes // deployment.devices**2)
    return Trial(call=_all_reduce, inputs={"x": x}, split=True, limit=0.0, floor_seconds=floor)


def all_to_all_trial(deployment: Deployment, workload: Workload) -> Trial:
    """Runs of none, one or two tiles."""
    devices = deployment.devices
    counts = PACKED_ROWS * Noise().rng.integers(0, 3, (devices, devices), np.int32)
    x = _terms(deployment, 2 * PACKED_ROWS * devices)
    floor = _floor(deployment, shard_bytes=PACKED_ROWS * x[0].nbytes)
    inputs = {"x": x, "counts": np.tile(counts, (devices, 1))}
    return Trial(call=_all_to_all, inputs=inputs, split=True, limit=0.0, floor_seconds=floor)


def _terms(deployment: Deployment, rows: int) -> np.ndarray:
    """`rows` for each device."""
    largest = max(LARGEST_SUM // deployment.devices, 1)
    terms = Noise().rng.integers(-largest, largest + 1, PERIOD).astype(deployment.dtype)
    return np.resize(terms, (deployment.devices * rows, deployment.model.hidden))


def _floor(deployment: Deployment, *, shard_bytes: int) -> float:
    devices, chip = deployment.devices, deployment.chip
    on_links = least_link_bytes(devices, shard_bytes) / chip.link_bytes_per_second
    return max(floor_seconds(chip, hbm_bytes=(devices + 1) * shard_bytes), on_links)


def _reduce_scatter(kernels: Kernels, cache: None, *, x: Array, each_axes: list[tuple[str, ...]]) -> tuple:
    return jnp.concatenate([kernels.reduce_scatter(x, axes=axes) for axes in each_axes]), cache


def _all_reduce(kernels: Kernels, cache: None, *, x: Array) -> tuple:
    return kernels.all_reduce(x, axes=ALL_AXES), cache


def _all_to_all(kernels: Kernels, cache: None, *, x: Array, counts: Array) -> tuple:
    arrived = jnp.arange(len(x))[:, None] < counts[:, lax.axis_index(ALL_AXES)].sum()
    return jnp.where(arrived, kernels.all_to_all(x, counts=counts, rows=len(x), axes=ALL_AXES), 0), cache
