"""The routed experts as one TPU kernel. Neither permuted tokens nor intermediates reach HBM.

The grid is over batches of tokens, usually one. Each expert's tokens are split into tiles, and a round takes as many
tiles as VMEM has room for, usually all of them:

    gate_up.py   find each tile's tokens, gather them, and keep SwiGLU of gate and up in VMEM
    down.py      for each block of columns: multiply by down, add rows to their tokens' sums, write the sums out

The two halves use the same VMEM in turn. Both stream the weights of only those experts that have a tile.

Where `costs/` finds that the sums would not stay in VMEM, `down_rows.py` writes the rows to HBM instead, and
`kernels/row_sum` adds them up on the SparseCores.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.experts import ExpertShapes, ExpertTiles, pick_tiles
from vllm_ironwood.kernels.experts.down import parked_sums_shape, run_down
from vllm_ironwood.kernels.experts.down_rows import rows_shape, run_down_rows
from vllm_ironwood.kernels.experts.gate_up import run_gate_up
from vllm_ironwood.kernels.experts.plan import Routing, TileList, find_places, lay_out_routing, list_tiles
from vllm_ironwood.kernels.experts.rounds import Ref, Round, Rows
from vllm_ironwood.kernels.experts.stream import prepare_scales
from vllm_ironwood.kernels.experts.tokens import RoutedTokens
from vllm_ironwood.kernels.experts.weights import ExpertWeights
from vllm_ironwood.kernels.row_sum.pallas import row_sum
from vllm_ironwood.kernels.target import Target


def routed_experts(
    weights: ExpertWeights, tokens: RoutedTokens, *, first_expert: Array, layer: Array, target: Target
) -> Array:
    """See `reference.routed_experts`."""
    tiles = pick_tiles(expert_shapes(weights, tokens), target.chip)
    if tiles.width < weights.gate.values.shape[3] and tokens.is_fp8:
        raise ValueError("These experts are too large to round their intermediates; give `weights` block scales.")
    routing = lay_out_routing(tokens, first_expert=first_expert, tiles=tiles)
    tile_list = list_tiles(routing, local_experts=weights.local_experts, tiles=tiles)
    weights = ExpertWeights(*(prepare_scales(matrix, layer) for matrix in (weights.gate, weights.up, weights.down)))

    batches = tokens.count // tiles.batch_tokens
    sums = jax.ShapeDtypeStruct((tokens.count, tokens.hidden), tokens.dtype)
    if tiles.on_sparse_cores:
        results = [rows_shape(tiles, batches=batches, hidden=tokens.hidden)]
    else:
        results = [sums, parked_sums_shape(tiles, hidden=tokens.hidden)]

    in_smem = pl.BlockSpec(memory_space=pltpu.SMEM)
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    out, *_ = pl.pallas_call(
        functools.partial(_kernel, tiles=tiles),
        grid=(batches,),
        in_specs=[
            in_smem,
            jax.tree.map(lambda _: in_smem, tile_list),
            jax.tree.map(_one_batch, routing),
            *jax.tree.map(lambda _: in_hbm, (tokens, weights)),
        ],
        out_specs=[in_hbm] * len(results),
        out_shape=results,
        scratch_shapes=[Rows.scratch(tiles, tokens.value_dtype)],
        # Every address comes from `find_members`, which stays inside the batch whatever the expert ids are.
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=target.chip.vmem_bytes, disable_bounds_checks=True),
        interpret=target.interpret,
        name="routed_experts",
    )(jnp.asarray(layer, jnp.int32).reshape(1), tile_list, routing, tokens, weights)
    if tiles.on_sparse_cores:
        places = find_places(routing, tile_list, local_experts=weights.local_experts, tiles=tiles)
        return row_sum(out, places=places, target=target)
    return out


def expert_shapes(weights: ExpertWeights, tokens: RoutedTokens) -> ExpertShapes:
    return ExpertShapes(
        tokens=tokens.count,
        top_k=tokens.top_k,
        experts=weights.local_experts * tokens.senders,
        local_experts=weights.local_experts,
        hidden=tokens.hidden,
        width=weights.gate.values.shape[3],
        weight_bytes=weights.gate.weight_bytes,
        activation_bytes=tokens.value_dtype.itemsize,
        sum_bytes=tokens.dtype.itemsize,
    )


def _one_batch(array: Array) -> pl.BlockSpec:
    return pl.BlockSpec((None, *array.shape[1:]), lambda batch: (batch, *[0] * (array.ndim - 1)))


def _kernel(
    layer_smem: Ref,
    tile_list_smem: TileList,
    routing_vmem: Routing,
    tokens_hbm: RoutedTokens,
    weights_hbm: ExpertWeights,
    *results_and_scratch: Any,
    tiles: ExpertTiles,
) -> None:
    *results_hbm, rows = results_and_scratch
    batch = pl.program_id(0)
    first_group = batch * weights_hbm.local_experts
    start, stop = tile_list_smem.starts[first_group], tile_list_smem.starts[first_group + weights_hbm.local_experts]
    # An expert too large for VMEM is several narrower ones whose results add up.
    width_blocks = weights_hbm.gate.values.shape[3] // tiles.width
    # With no tile at all, one round still has to write the zeros.
    rounds = jnp.maximum(pl.cdiv(stop - start, tiles.round_tiles) * width_blocks, 1)

    @pl.loop(0, rounds)
    def _(index: Array) -> None:
        first_tile = start + lax.div(index, width_blocks) * tiles.round_tiles
        round = Round(
            tiles=tiles,
            tile_list_smem=tile_list_smem,
            rows=rows,
            layer=layer_smem[0],
            first_token=batch * tiles.batch_tokens,
            first_group=first_group,
            first_tile=first_tile,
            count=jnp.minimum(stop - first_tile, tiles.round_tiles),
            width_block=lax.rem(index, width_blocks),
            is_first=index == 0,
            is_last=index == rounds - 1,
        )
        pl.when(round.count > 0)(lambda: run_gate_up(round, weights_hbm, tokens_hbm, routing_vmem))
        (run_down_rows if tiles.on_sparse_cores else run_down)(round, weights_hbm.down, *results_hbm)
