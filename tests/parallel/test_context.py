"""A chunk that is split over ranks leaves the outputs and the caches that its owner alone would."""

import random
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from vllm_ironwood.costs.split import LENT_TOKENS, slice_tokens
from vllm_ironwood.kernels import (
    PagedCache,
    PagedLayout,
    RaggedBatch,
    RecurrentCache,
    RecurrentLayout,
    StateSlots,
    select_kernels,
)
from vllm_ironwood.parallel.context import split_kernels
from vllm_ironwood.parallel.context.split import Slices, Split
from vllm_ironwood.parallel.mesh import make_mesh

BUCKET = 32
LAYER = 1
PAGE_TOKENS = 128
COLUMNS = 128
REFERENCE = select_kernels("reference")
STATES = RecurrentLayout(
    layers=2,
    key_heads=1,
    value_heads=2,
    key_dim=128,
    value_dim=128,
    conv_taps=4,
    replay_tokens=5,
    state_dtype="float32",
    conv_dtype="float32",
)
# Each group: its owner's index, its slices, and the chunk's context. Every rank has a prefill of OWN tokens as well.
OWN = 3
TWO_GROUPS = [(1, [29, 17, 0, 20], LENT_TOKENS + 100), (3, [1, 2, 1, 1], 0)]
ONE_IDLE_GROUP = [(0, [0, 0, 0, 0], 0), (0, [5, 29, 29, 2], 2)]
PAIR = [(0, [9, 20], 120)]


class Step:
    """The same work in two forms: split, and with each chunk whole on its owner."""

    def __init__(self, groups):
        self.size = len(groups[0][1])
        self.ranks = self.size * len(groups)
        self.tokens = np.concatenate([slices for _, slices, _ in groups])
        self.owners = np.repeat([number * self.size + group[0] for number, group in enumerate(groups)], self.size)
        self.contexts = np.repeat([context for _, _, context in groups], self.size)
        self.offsets = np.zeros(self.ranks, int)  # of each slice in its chunk
        for owner in set(self.owners):
            order = sorted(np.flatnonzero(self.owners == owner), key=lambda rank: rank == owner)
            self.offsets[order] = self.tokens[order].cumsum() - self.tokens[order]
        self.is_owner = (self.owners == np.arange(self.ranks)) & (self.tokens > 0)
        self.rng = np.random.default_rng(0)

    def noise(self, width, dtype):
        """By rank: its own tokens, and then its whole chunk."""
        return jnp.asarray(self.rng.normal(size=(self.ranks, self.size * BUCKET, width)), dtype)

    def spread(self, whole):
        """Each rank's own tokens and its slice, and NaN for padding."""
        whole = np.asarray(whole)
        split = np.full_like(whole[:, :BUCKET], np.nan)
        split[:, :OWN] = whole[:, :OWN]
        for rank, (owner, offset, tokens) in enumerate(zip(self.owners, self.offsets, self.tokens, strict=True)):
            split[rank, OWN : OWN + tokens] = whole[owner, OWN + offset : OWN + offset + tokens]
        return split

    def batch(self, *, is_split):
        lengths = self.is_owner * (self.tokens + (0 if is_split else self.offsets))
        rows = [
            ([0, OWN, OWN + length], [7, context + offset * is_split], [0, 1], 0, 1 + (length > 0))
            for length, context, offset in zip(lengths, self.contexts, self.offsets, strict=True)
        ]
        return RaggedBatch(*(jnp.array(column, jnp.int32) for column in zip(*rows, strict=True)))

    def compare(self, operation, kernels, cache, tokens, others, *, error):
        """`operation(kernels, cache, batch, tokens, others)` runs on one rank."""
        slices = Slices(*map(jnp.asarray, (self.tokens, self.contexts + self.offsets, self.owners)))

        def on_rank(*arguments, is_split):
            cache, batch, tokens, others = jax.tree.map(lambda x: x[0], arguments)
            if not is_split:
                return jax.tree.map(lambda x: x[None], operation(REFERENCE, cache, batch, tokens, others))
            split = Split.of(slices, batch, size=self.size)
            results = operation(split_kernels(kernels, split), cache, split.with_slice(batch), tokens, others)
            return jax.tree.map(lambda x: x[None], results)

        def run(tokens, *, is_split):
            specs = {"in_specs": PartitionSpec("dp"), "out_specs": PartitionSpec("dp"), "check_vma": False}
            mesh = make_mesh(jax.devices(), dp=self.ranks, tp=1)
            mapped = jax.shard_map(lambda *x: on_rank(*x, is_split=is_split), mesh=mesh, **specs)
            return jax.device_get(jax.jit(mapped)(cache, self.batch(is_split=is_split), tokens, others))

        expected, expected_cache = run(tokens, is_split=False)
        actual, actual_cache = run(jax.tree.map(self.spread, tokens), is_split=True)
        expected = np.nan_to_num(self.spread(expected).astype(np.float32))
        np.testing.assert_allclose(actual.astype(np.float32), expected, atol=error * np.abs(expected).max())
        return actual_cache, expected_cache


def cases(*formats, interpreted):
    first, *others = formats
    return [
        ("reference", TWO_GROUPS, *first),
        *(pytest.param("reference", ONE_IDLE_GROUP, *other, marks=pytest.mark.thorough) for other in others),
        ("interpret", PAIR, *interpreted),
        *(pytest.param("interpret", ONE_IDLE_GROUP, *one, marks=pytest.mark.thorough) for one in formats),
    ]


@pytest.mark.parametrize(
    ("kernels", "groups", "dtype", "error"),
    cases(("float32", 1e-5), ("bfloat16", 2e-2), interpreted=("float32", 1e-5)),
)
def test_the_gated_delta_rule(kernels, groups, dtype, error):
    step = Step(groups)
    layout = replace(STATES, conv_dtype=dtype)
    empty = RecurrentCache.zeros(layout, state_slots=4, max_num_seqs=2)
    cache = jax.tree.map(lambda x: jnp.asarray(step.rng.normal(size=(step.ranks, *x.shape)), x.dtype), empty)
    cache = replace(cache, conv=cache.conv.at[..., layout.conv_channels // 128 :, :].set(0))
    gates = step.noise(layout.value_heads, "float32")
    tokens = {
        "qkv": step.noise(layout.conv_channels, dtype),
        "log_decay": -0.02 * abs(gates),
        "beta": jnp.tanh(gates**2),
    }
    conv_weight = jnp.asarray(step.rng.normal(size=(layout.conv_taps, layout.conv_channels)), "float32")

    def operation(kernels, cache, batch, tokens, own_batch):
        ends = own_batch.context + jnp.diff(own_batch.starts)
        slots = StateSlots(jnp.array([1, 2]), own_batch.context, jnp.array([1, 3]), ends)
        return kernels.gated_delta(cache, **tokens, conv_weight=conv_weight, layer=LAYER, batch=batch, slots=slots)

    whole = step.batch(is_split=False)
    actual, expected = step.compare(operation, select_kernels(kernels), cache, tokens, whole, error=error)
    np.testing.assert_allclose(actual.states, expected.states, atol=error * np.abs(expected.states).max())
    np.testing.assert_array_equal(actual.conv, expected.conv)
    assert (expected.states[step.is_owner, LAYER, 3] != cache.states[step.is_owner, LAYER, 3]).all()


@pytest.mark.parametrize(
    ("kernels", "groups", "pages"),
    cases(("turboquant_4bit_nc",), ("float32",), ("float8_e4m3fn",), interpreted=("float32",)),
)
def test_attention(kernels, groups, pages):
    step = Step(groups)
    used = -(-(step.contexts.max() + step.size * BUCKET) // PAGE_TOKENS)
    empty = PagedCache.zeros(PagedLayout(2, 1, 256, PAGE_TOKENS, pages), pages=2 + used)

    def noise(x):
        shape = step.ranks, *x.shape
        return jnp.asarray(
            step.rng.integers(256, size=shape) if x.dtype == jnp.uint8 else step.rng.random(shape), x.dtype
        )

    page_table = np.zeros((step.ranks, 2, COLUMNS), np.int32)
    for own in page_table:
        own[0, 0], *own[1, :used] = 1 + step.rng.permutation(1 + used)
    tokens = {"q": 3 * step.noise(512, "float32"), "k": step.noise(256, "float32"), "v": step.noise(256, "float32")}

    def operation(kernels, cache, batch, tokens, page_table):
        return kernels.paged_attention(cache, **tokens, page_table=page_table, layer=jnp.int32(LAYER), batch=batch)

    cache = jax.tree.map(noise, empty)
    actual, expected = step.compare(operation, select_kernels(kernels), cache, tokens, page_table, error=1e-5)
    for ours, theirs in zip(actual.arrays, expected.arrays, strict=True):
        np.testing.assert_allclose(ours.astype(np.float32), theirs.astype(np.float32), rtol=1e-5)


def test_slices_add_up_and_leave_the_busiest_rank_as_few_tokens_as_can_be():
    rng = random.Random(0)
    for _ in range(300):
        taken = [rng.choice([0, rng.randrange(40)]) for _ in range(rng.choice([2, 4, 8]))]
        owner = rng.randrange(len(taken))
        tokens = rng.randint(1, 100)
        slices = slice_tokens(tokens, taken, owner=owner)
        one_by_one = [own + (member == owner) for member, own in enumerate(taken)]
        for _ in range(tokens - 1):
            one_by_one[one_by_one.index(min(one_by_one))] += 1
        assert sum(slices) == tokens and min(slices) >= 0 and slices[owner] >= 1
        assert max(np.add(taken, slices)) == max(one_by_one)
