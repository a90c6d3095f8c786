"""The collectives. Their inputs are small integers, so any order of adding gives the same result."""

import operator
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vllm_ironwood.costs.collectives import DEVICE_COUNTS, least_link_bytes
from vllm_ironwood.doctor.noise import PERIOD, Noise
from vllm_ironwood.doctor.trial import Trial
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.parallel.rank import IN_RANK
from vllm_ironwood.specs import PACKED_ROWS, Deployment

LARGEST_SUM = 255  # bfloat16 holds every integer up to here
MOST_ROWS = 65536  # on all devices together


def scatter_axes(deployment: Deployment) -> list[tuple[str, ...]]:
    """Those over which the deployment runs the reduce-scatter."""
    layout = deployment.layout
    all_by_all_to_all = layout.devices > DEVICE_COUNTS[-1] and deployment.uses_kernel("all_to_all")
    from_experts = deployment.model.experts and layout.shards_tokens and layout.devices > 1 and not all_by_all_to_all
    return [ALL_AXES] * bool(from_experts) + [IN_RANK] * (layout.tp > 1)


def reduce_scatter_trial(deployment: Deployment, workload: Workload) -> Trial:
    rows = min(workload.micro_batch(deployment)[1], max(MOST_ROWS // deployment.devices**2, PACKED_ROWS))
    x = _terms(deployment, deployment.devices * rows)
    call = partial(_reduce_scatter, each_axes=scatter_axes(deployment))
    return _trial(call, {"x": x}, devices=deployment.devices, shard_bytes=x.nbytes // deployment.devices**2)


def all_reduce_trial(deployment: Deployment, workload: Workload) -> Trial:
    """It moves each shard twice: to scatter it, and to gather it."""
    x = _terms(deployment, min(workload.bucket, (deployment.devices - 1) * PACKED_ROWS))
    call = partial(operator.call, axes=ALL_AXES)
    return _trial(call, {"x": x}, devices=deployment.devices, shard_bytes=2 * x.nbytes // deployment.devices**2)


def all_to_all_trial(deployment: Deployment, workload: Workload) -> Trial:
    """Runs of none, one or two tiles."""
    counts = PACKED_ROWS * Noise().rng.integers(0, 3, (deployment.devices, deployment.devices), np.int32)
    x = _terms(deployment, 2 * PACKED_ROWS * deployment.devices)
    inputs = {"x": x, "counts": np.tile(counts, (deployment.devices, 1))}
    return _trial(_all_to_all, inputs, devices=deployment.devices, shard_bytes=PACKED_ROWS * x[0].nbytes)


def _terms(deployment: Deployment, rows: int) -> np.ndarray:
    """`rows` for each device."""
    largest = max(LARGEST_SUM // deployment.devices, 1)
    terms = Noise().rng.integers(-largest, largest + 1, PERIOD).astype(deployment.dtype)
    return np.resize(terms, (deployment.devices * rows, deployment.model.hidden))


def _trial(call: Callable, inputs: dict[str, np.ndarray], *, devices: int, shard_bytes: int) -> Trial:
    hbm_bytes = (devices + 1) * shard_bytes
    link_bytes = least_link_bytes(devices, shard_bytes)
    return Trial(call=call, inputs=inputs, sharded=True, limit=0.0, hbm_bytes=hbm_bytes, link_bytes=link_bytes)


def _reduce_scatter(reduce_scatter: Callable, *, x: Array, each_axes: list[tuple[str, ...]]) -> Array:
    return jnp.concatenate([reduce_scatter(x, axes=axes) for axes in each_axes])


def _all_to_all(all_to_all: Callable, *, x: Array, counts: Array) -> Array:
    arrived = jnp.arange(len(x))[:, None] < counts[:, lax.axis_index(ALL_AXES)].sum()
    return jnp.where(arrived, all_to_all(x, counts=counts, rows=len(x), axes=ALL_AXES), 0)
