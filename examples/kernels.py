"""One hybrid layer on the public kernels, with JAX alone: gated delta, paged attention, then a mixture of experts.

It prefills two prompts and decodes a few tokens on two simulated devices, in Pallas's interpreter, and compares every
step with the plain JAX references. Heads and experts are sharded over the mesh axis "model", as are tokens in between.

    python examples/kernels.py
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P

from vllm_ironwood.kernels import (
    NULL_STATE_SLOT,
    ExpertWeights,
    Kernels,
    Matrix,
    PagedCache,
    PagedLayout,
    RaggedBatch,
    RecurrentCache,
    RecurrentLayout,
    StateSlots,
    run_experts,
    select_kernels,
)

AXES = ("model",)
DEVICES = 2
TOKENS = 32  # every step is padded to this, so one program serves prefill and decode
HIDDEN = 128
HEAD_DIM = 128
EXPERTS = 4
TOP_K = 2
PROMPT_LENGTHS = (19, 6)
DECODE_STEPS = 3
TOLERANCE = 1e-4  # of the largest output; float32 sums differ in their order

# Layouts describe one device's heads.
RECURRENT = RecurrentLayout(
    layers=1,
    key_heads=1,
    value_heads=1,
    key_dim=HEAD_DIM,
    value_dim=HEAD_DIM,
    conv_taps=4,
    replay_tokens=2,
    state_dtype="float32",
    conv_dtype="float32",
)
PAGED = PagedLayout(layers=1, kv_heads=1, head_dim=HEAD_DIM, page_tokens=128, dtype="float32")

type Caches = tuple[RecurrentCache, PagedCache]


def random_weights(rng: np.random.Generator) -> dict[str, Array]:
    """The first axis of each is the device."""
    shapes = {
        "delta_qkv": (HIDDEN, RECURRENT.conv_channels),
        "delta_gates": (HIDDEN, 2 * RECURRENT.value_heads),
        "conv": (RECURRENT.conv_taps, RECURRENT.conv_channels),
        "delta_out": (HEAD_DIM, HIDDEN),
        "attention_qkv": (HIDDEN, 3 * HEAD_DIM),
        "attention_out": (HEAD_DIM, HIDDEN),
        "router": (HIDDEN, EXPERTS // DEVICES),
        **dict.fromkeys(("gate", "up", "down"), (1, EXPERTS // DEVICES, HIDDEN, HIDDEN)),
    }
    return {
        name: jnp.asarray(rng.standard_normal((DEVICES, *shape), np.float32) * shape[-2] ** -0.5)
        for name, shape in shapes.items()
    }


def empty_caches() -> Caches:
    requests = len(PROMPT_LENGTHS)
    states = RecurrentCache.zeros(RECURRENT, state_slots=1 + requests, max_num_seqs=requests)
    return states, PagedCache.zeros(PAGED, pages=requests)


def hybrid_layer(
    kernels: Kernels, weights: dict[str, Array], caches: Caches, x: Array, batch: RaggedBatch, slots: StateSlots
) -> tuple[Array, Caches]:
    """On one device. x and the result are its tokens, [TOKENS / DEVICES, HIDDEN]."""
    weights = {name: stack[0] for name, stack in weights.items()}
    states, pages = caches
    gather = partial(jax.lax.all_gather, axis_name=AXES, tiled=True)

    tokens = gather(x)
    decay, beta = jnp.split(tokens @ weights["delta_gates"], 2, axis=1)
    mixed, states = kernels.gated_delta(
        states,
        tokens @ weights["delta_qkv"],
        conv_weight=weights["conv"],
        log_decay=-jax.nn.softplus(decay),
        beta=jax.nn.sigmoid(beta),
        layer=0,
        batch=batch,
        slots=slots,
    )
    x += kernels.reduce_scatter(mixed @ weights["delta_out"], axes=AXES)

    q, k, v = jnp.split(gather(x) @ weights["attention_qkv"], 3, axis=1)
    page_table = jnp.zeros((len(PROMPT_LENGTHS), 128), jnp.int32).at[:, 0].set(batch.req_indices)  # one page each
    mixed, pages = kernels.paged_attention(pages, q, k=k, v=v, page_table=page_table, layer=0, batch=batch)
    x += kernels.reduce_scatter(mixed @ weights["attention_out"], axes=AXES)

    best, expert_ids = jax.lax.top_k(x @ gather(weights["router"], axis=1), TOP_K)
    is_real = batch.token_is_real(TOKENS).reshape(DEVICES, -1, 1)[jax.lax.axis_index(AXES)]
    x += run_experts(
        ExpertWeights(Matrix(weights["gate"]), Matrix(weights["up"]), Matrix(weights["down"])),
        x,
        expert_ids=jnp.where(is_real, expert_ids, -1),
        routing_weights=jax.nn.softmax(best),
        layer=0,
        axes=AXES,
        kernels=kernels,
    )
    return x, (states, pages)


def schedule() -> list[tuple[RaggedBatch, StateSlots]]:
    """The scheduler's part: one step of prefills, then the decodes. Request i keeps state slot 1 + i throughout."""
    requests = np.arange(len(PROMPT_LENGTHS), dtype=np.int32)
    state_slots = 1 + requests
    context = np.zeros_like(requests)
    stored = context
    steps = []
    for is_decode in [False] + [True] * DECODE_STEPS:
        lengths = np.ones_like(requests) if is_decode else np.array(PROMPT_LENGTHS, np.int32)
        starts = np.cumsum([0, *lengths], dtype=np.int32)
        batch = RaggedBatch(starts, context, requests, num_decodes=is_decode * len(requests), num_seqs=len(requests))
        context = context + lengths
        # A prefill always writes its state. A decode need do so only when its replay buffer is full.
        writes = (context - stored == RECURRENT.replay_tokens) | (not is_decode)
        write_at = np.where(writes, context, stored)
        write = np.where(writes, state_slots, NULL_STATE_SLOT)
        steps.append((batch, StateSlots(read=state_slots, stored=stored, write=write, write_at=write_at)))
        stored = write_at
    return steps


def serve(kernels: Kernels) -> list[np.ndarray]:
    """Each step's output for its real tokens."""
    mesh = jax.make_mesh((DEVICES,), AXES, (jax.sharding.AxisType.Auto,))
    sharded = P(AXES)
    on_mesh = partial(jax.shard_map, mesh=mesh, out_specs=sharded, check_vma=False)
    layer = on_mesh(partial(hybrid_layer, kernels), in_specs=(sharded, sharded, sharded, P(), P()))
    step = jax.jit(layer, donate_argnums=1)

    rng = np.random.default_rng(0)
    weights = random_weights(rng)
    caches = jax.jit(on_mesh(empty_caches, in_specs=()))()
    outputs = []
    for batch, slots in schedule():
        out, caches = step(weights, caches, rng.standard_normal((TOKENS, HIDDEN), np.float32), batch, slots)
        outputs.append(np.asarray(out)[: batch.starts[-1]])
    return outputs


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    results = zip(serve(select_kernels("interpret")), serve(select_kernels("reference")), strict=True)
    for index, (actual, expected) in enumerate(results):
        error = np.abs(actual - expected).max() / np.abs(expected).max()
        print(f"step {index}: {'decode' if index else 'prefill'} of {len(actual)} tokens, relative error {error:.1e}")
        if not error < TOLERANCE:
            raise SystemExit(f"The kernels differ from the references by more than {TOLERANCE}.")
    print("The kernels match the references.")


if __name__ == "__main__":
    main()
