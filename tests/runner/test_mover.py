"""Blocks in host memory are the same under every layout. Each number here says which head it belongs to."""

import time
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.deployments import deployment_of
from tests.small import small_config
from vllm_ironwood.kernels.gated_delta.cache import fold, unfold
from vllm_ironwood.parallel.arrays import lower_zeros
from vllm_ironwood.runner.host.blocks import kinds_of
from vllm_ironwood.runner.host.mover import BlockIds, Mover
from vllm_ironwood.runner.programs import Signatures, define_programs

# The small model has 2, 2 and 4 heads of these.
QUERIES = 0
KEYS = 10
VALUES = 20


def conv_of(heads):
    return np.asarray(fold(jnp.broadcast_to(jnp.repeat(jnp.float32(heads), 128), (3, 1, 3, 128 * len(heads)))))


@pytest.mark.parametrize(
    ("flags", "shards"),
    [
        ("-dp 2 -tp 2", [([0], [0], [0, 1]), ([1], [1], [2, 3])]),
        ("-dp 2 -tp 4 --kv-cache-dtype turboquant_4bit_nc", [([v // 2], [v // 2], [v]) for v in range(4)]),
    ],
)
def test_each_device_gets_its_own_heads_and_gives_them_back(tmp_path, flags, shards):
    flags += " --dtype float32 --max-num-seqs 2 --kv-offloading-size 1"
    deployment, mesh = deployment_of(tmp_path, small_config(), flags, devices=jax.devices())
    deployment = replace(deployment, pages_per_move=2)
    shapes = Signatures.of(deployment, mesh, pages=5, state_slots=3)
    lowers = define_programs(deployment, mesh, shapes)
    programs = {name: lower().compile() for name, lower in lowers.items() if name.startswith(("read_", "write_"))}
    mover = Mover(deployment, mesh, programs)
    caches = lower_zeros(shapes.caches).compile()()
    pages, states = kinds_of(deployment)
    rng = np.random.default_rng(0)
    ids = BlockIds(rank=1, pages=[4, 1, 3], state_slot=2)

    def noise(kind):
        return {name: rng.integers(1, 200, spec.shape).astype(spec.dtype) for name, spec in kind.whole.items()}

    def complete(move):
        nonlocal caches
        while not move.done():
            caches = mover.advance(caches)
            time.sleep(0.001)
        return move.result()

    every_head = [QUERIES, QUERIES + 1, KEYS, KEYS + 1, *range(VALUES, VALUES + 4)]
    blocks = [*(noise(pages) for _ in ids.pages), noise(states) | {"conv": conv_of(every_head)}]
    complete(mover.write(ids, blocks))

    def on(device, array):
        return np.split(np.asarray(array), deployment.devices)[device]

    for device, (kv, keys, values) in enumerate(shards, start=len(shards)):
        for page, block in zip(ids.pages, blocks, strict=False):
            for name, array in block.items():
                np.testing.assert_array_equal(on(device, getattr(caches.pages, name))[:, [page]], array[:, :, :, kv])
        np.testing.assert_array_equal(on(device, caches.states.states)[:, [2]], blocks[-1]["states"][:, :, values])
        own = [first + head for first, heads in [(QUERIES, keys), (KEYS, keys), (VALUES, values)] for head in heads]
        assert unfold(on(device, caches.states.conv)[0, 2, 0], 128 * len(own))[::128].tolist() == own
    assert not any(on(device, array).any() for device in range(len(shards)) for array in jax.tree.leaves(caches))
    jax.tree.map(np.testing.assert_array_equal, complete(mover.read(ids)), blocks)
