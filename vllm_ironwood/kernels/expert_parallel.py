"""Expert parallelism: take each token to the devices that hold its experts, and bring the sums back."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.costs.dispatch import Exchange
from vllm_ironwood.costs.experts import micro_batch_tokens
from vllm_ironwood.kernels.all_to_all.reference import starts
from vllm_ironwood.kernels.arguments import check_array
from vllm_ironwood.kernels.experts.tokens import RoutedTokens, pack_tokens
from vllm_ironwood.kernels.experts.weights import ExpertWeights
from vllm_ironwood.kernels.select import Kernels
from vllm_ironwood.specs import PACKED_ROWS, round_up


def run_experts(
    weights: ExpertWeights,  # this device's: device d holds the experts from d * local_experts on
    x: Array,  # [tokens, hidden]: this device's
    *,
    expert_ids: Array,  # i32[tokens, top_k], counted over all devices; -1 for a padding token, which gets zeros
    routing_weights: Array,  # f32[tokens, top_k]
    layer: Array,  # i32[]
    axes: str | tuple[str, ...],  # of the mesh, over which tokens and experts are sharded, the last one fastest
    kernels: Kernels,
) -> Array:
    """Return each token's weighted sum of its experts' SwiGLU, shaped and typed like x. Call it inside `shard_map`.

    All tokens are gathered on every device, and the sums are reduce-scattered, unless an all-to-all is quicker.
    `ExpertWeights` gives the weights' layout. Tokens are a multiple of 16, and hidden and width of 128.

    >>> mesh = jax.make_mesh((2,), ("ep",), (jax.sharding.AxisType.Auto,))
    >>> @jax.shard_map(mesh=mesh, in_specs=(jax.P(None, "ep"), jax.P("ep")), out_specs=jax.P("ep"), check_vma=False)
    ... def moe(weights, x):
    ...     best, expert_ids = jax.lax.top_k(x[:, :4], 2)  # in place of a router
    ...     return run_experts(weights, x, expert_ids=expert_ids, routing_weights=jax.nn.softmax(best), layer=0,
    ...                        axes="ep", kernels=select_kernels("interpret"))
    >>> matrix = Matrix(jnp.ones((1, 4, 128, 128)))
    >>> jax.jit(moe)(ExpertWeights(gate=matrix, up=matrix, down=matrix), jnp.ones((32, 128))).shape
    (32, 128)
    """
    weights.check()
    check_array("x", x, tokens=None, hidden=weights.gate.sides[0])
    check_array("expert_ids", expert_ids, "int32", tokens=len(x), top_k=None)
    check_array("routing_weights", routing_weights, "float32", tokens=len(x), top_k=expert_ids.shape[1])
    axes = (axes,) if isinstance(axes, str) else tuple(axes)
    devices = lax.axis_size(axes)
    as_fp8 = weights.gate.takes_fp8
    has_kernel = "all_to_all" not in kernels.references
    exchange = Exchange(
        has_kernel, kernels.chip, devices, len(x), x.shape[1], expert_ids.shape[1], x.dtype.itemsize, as_fp8
    )
    if exchange.prefers_all_to_all:
        return route_to_experts(
            weights, x, expert_ids=expert_ids, routing_weights=routing_weights, layer=layer, axes=axes, kernels=kernels
        )
    first_expert = lax.axis_index(axes) * weights.local_experts

    def gather(x: Array, expert_ids: Array, routing_weights: Array) -> RoutedTokens:
        own = pack_tokens(x, expert_ids=expert_ids, routing_weights=routing_weights, as_fp8=as_fp8)
        return replace(own, words=kernels.all_gather(own.words, axes=axes))

    size = micro_batch_tokens(kernels.chip, own_tokens=len(x), devices=devices)
    parts = [slice(start, start + size) for start in range(0, len(x), size)]
    waiting = [gather(x[part], expert_ids[part], routing_weights[part]) for part in parts]
    sums = []
    while waiting:
        partial = kernels.routed_experts(weights, waiting.pop(0), first_expert=first_expert, layer=layer)
        if waiting:  # XLA would otherwise wait for the next part before it starts the experts on this one
            partial, waiting[0] = lax.optimization_barrier((partial, waiting[0]))
        sums.append(kernels.reduce_scatter(partial, axes=axes))
    return jnp.concatenate(sums)


def run_own_experts(
    weights: ExpertWeights,
    x: Array,
    *,
    expert_ids: Array,
    routing_weights: Array,
    layer: Array,
    axes: tuple[str, ...],
    kernels: Kernels,
) -> Array:
    """This device's part of that sum, where every device has all tokens already."""

    def pack(x: Array, expert_ids: Array, routing_weights: Array) -> RoutedTokens:
        return pack_tokens(x, expert_ids=expert_ids, routing_weights=routing_weights, as_fp8=weights.gate.takes_fp8)

    # The kernel sizes its tiles for one device of as many as there are messages.
    messages = math.gcd(lax.axis_size(axes), len(x))
    by_message = (array.reshape(messages, -1, array.shape[1]) for array in (x, expert_ids, routing_weights))
    tokens = jax.vmap(pack)(*by_message)
    first_expert = lax.axis_index(axes) * weights.local_experts
    return kernels.routed_experts(weights, tokens.joined(), first_expert=first_expert, layer=layer)


def route_to_experts(
    weights: ExpertWeights,
    x: Array,
    *,
    expert_ids: Array,
    routing_weights: Array,
    layer: Array,
    axes: tuple[str, ...],
    kernels: Kernels,
) -> Array:
    """`run_experts` on a large slice: a token goes only to the devices that hold its experts, once to each.

    Buffers have room for any routing, so no token is dropped. Links and experts work only on the rows that are in use.
    """
    devices = lax.axis_size(axes)
    device = lax.axis_index(axes)
    tokens, top_k = expert_ids.shape
    part = micro_batch_tokens(kernels.chip, own_tokens=len(x), devices=devices)
    room = devices * min(tokens, round_up(-(-tokens * top_k // devices), PACKED_ROWS) + PACKED_ROWS)
    places, lengths = _plan_runs(expert_ids // weights.local_experts, devices=devices, nowhere=room)
    counts = kernels.all_gather(lengths[None], axes=axes)

    own = pack_tokens(x, expert_ids=expert_ids, routing_weights=routing_weights, as_fp8=weights.gate.takes_fp8)
    sources = jnp.full(room, tokens).at[places].set(jnp.indices(places.shape)[0], mode="drop")
    outgoing = own.as_rows().at[sources].get(mode="fill", fill_value=own.NO_ROW)
    incoming = kernels.all_to_all(outgoing, counts=counts, rows=devices * round_up(tokens, part), axes=axes)
    arrived = counts[:, device].sum()
    batch = devices * part

    def run_batch(index: Array, sums: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(incoming, index * batch, batch)
        rows = jnp.where((index * batch + jnp.arange(batch) < arrived)[:, None], rows, jnp.uint32(own.NO_ROW))
        messages = jax.vmap(own.from_rows)(rows.reshape(devices, part, -1)).joined()
        result = kernels.routed_experts(weights, messages, first_expert=device * weights.local_experts, layer=layer)
        return lax.dynamic_update_slice_in_dim(sums, result, index * batch, axis=0)

    # All wait for the busiest device anyway, and the interpreter needs them to make the same calls.
    batches = -(-counts.sum(axis=0).max() // batch)
    sums = lax.fori_loop(0, batches, run_batch, lax.empty((len(incoming), x.shape[1]), x.dtype))
    returned = kernels.all_to_all(sums, counts=counts.T, rows=room, axes=axes)
    return returned.at[places.T].get(mode="fill", fill_value=0).sum(axis=0, dtype=jnp.float32).astype(x.dtype)


def _plan_runs(owners: Array, *, devices: int, nowhere: int) -> tuple[Array, Array]:
    """owners: i32[tokens, top_k], the device of each pick, or -1.

    Return the row of each pick that is its token's first on that device, and the length of each device's run.
    """
    goes = (owners[:, :, None] == jnp.arange(devices)).any(axis=1).astype(jnp.int32)
    lengths = -(-goes.sum(axis=0) // PACKED_ROWS) * PACKED_ROWS
    places = jnp.take_along_axis(starts(lengths) + starts(goes), owners, axis=1)
    repeats = jnp.tril(owners[:, :, None] == owners[:, None, :], k=-1).any(axis=2)
    return jnp.where((owners < 0) | repeats, nowhere, places), lengths
