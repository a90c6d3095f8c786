"""Both forms of the gated delta rule serve sequences step by step, and are held against a float64 recurrence."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.instruments import INTERPRETER, compile_for_ironwood
from vllm_ironwood.costs.gated_delta import CHUNK_TOKENS
from vllm_ironwood.kernels.gated_delta import pallas, reference
from vllm_ironwood.kernels.gated_delta.cache import RecurrentCache, StateSlots, unfold
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs.arrays import ArraySpec
from vllm_ironwood.specs.recurrent_layout import RecurrentLayout

FORMS = {
    "reference": jax.jit(reference.gated_delta),
    "pallas": jax.jit(functools.partial(pallas.gated_delta, target=INTERPRETER)),
}
LAYER = 1
MAX_NUM_SEQS = 8
STATE_SLOTS = 12
SMALL = RecurrentLayout(
    layers=2,
    key_heads=2,
    value_heads=6,
    key_dim=128,
    value_dim=128,
    conv_taps=4,
    replay_tokens=5,
    state_dtype="float32",
    conv_dtype="float32",
)
BFLOAT16 = dataclasses.replace(SMALL, value_heads=4, replay_tokens=9, conv_dtype="bfloat16")
LARGEST = dataclasses.replace(BFLOAT16, layers=45, key_heads=16, value_heads=64, replay_tokens=16)

# The root mean square error over the root mean square value, for one token's output or one state.
FLOAT32_ERROR = 3e-6
BFLOAT16_ERROR = 1e-2


def cache_specs(layout):
    return RecurrentCache(**layout.state_slot_arrays(STATE_SLOTS), **layout.request_arrays(MAX_NUM_SEQS))


def error(actual, expected):
    actual, expected = (np.asarray(x, np.float64).reshape(len(x), -1) for x in (actual, expected))
    return np.max(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))


@dataclasses.dataclass
class Sequence:
    req_idx: int
    state_slot: int
    qkv: np.ndarray  # these three hold every token so far
    log_decay: np.ndarray
    beta: np.ndarray
    stored: int = 0

    def keep(self, tokens):
        self.qkv = self.qkv[:tokens]
        self.log_decay = self.log_decay[:tokens]
        self.beta = self.beta[:tokens]


@dataclasses.dataclass
class Turn:
    sequence: Sequence
    length: int
    write_at: int | None = None  # by default a prefill writes at its end, and a decode does not write
    write: int | None = None  # by default the state slot that is read


class Engine:
    """Runs steps on a cache that starts as NaN, and checks all that each step returns."""

    def __init__(self, form, layout=SMALL, *, tokens=304, decode_tokens=3):
        self.function = FORMS[form]
        self.layout = layout
        self.tokens = tokens
        self.decode_tokens = decode_tokens
        self.random = np.random.default_rng(0)
        self.cache = jax.tree.map(lambda spec: jnp.full(spec.shape, np.nan, spec.dtype), cache_specs(layout))
        self.weight = self.random.normal(0, 0.5, (layout.conv_taps, layout.conv_channels)).astype(np.float32)
        self.limit = (
            FLOAT32_ERROR if layout.conv_dtype == "float32" and layout.state_dtype == "float32" else BFLOAT16_ERROR
        )

    def draw(self, tokens):
        heads = self.layout.value_heads
        return (
            self.random.normal(size=(tokens, self.layout.conv_channels)),
            -self.random.exponential(np.geomspace(1e-3, 2, heads), (tokens, heads)),
            self.random.uniform(size=(tokens, heads)),
        )

    def admit(self, req_idx, state_slot):
        return Sequence(req_idx, state_slot, *self.draw(0))

    def recur(self, sequence, tokens):
        """The outputs for a sequence's first tokens, and the state and the convolution's window after them."""
        layout = self.layout
        taps = self.layout.conv_taps
        inputs = np.concatenate([np.zeros((taps - 1, layout.conv_channels)), sequence.qkv[:tokens]])
        x = sum(inputs[tap : tap + tokens] * self.weight[tap] for tap in range(taps))
        x = (x / (1 + np.exp(-x))).reshape(tokens, -1, layout.key_dim)
        q, k, v = np.split(x, [layout.key_heads, 2 * layout.key_heads], axis=1)
        q, k = (x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6) for x in (q, k))
        q, k = (x.repeat(layout.value_heads // layout.key_heads, axis=1) for x in (q, k))
        state = np.zeros((layout.value_heads, layout.key_dim, layout.value_dim))
        out = []
        for t in range(tokens):
            state *= np.exp(sequence.log_decay[t])[:, None, None]
            state += k[t, :, :, None] * (sequence.beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state))
            out.append(q[t, :, None] @ state / np.sqrt(layout.key_dim))
        return np.array(out), state, inputs[tokens:]

    def step(self, decodes=(), prefills=()):
        turns = [*decodes, *prefills]
        before = self.cache
        starts = np.cumsum([0] + [turn.length for turn in turns] + [0] * (MAX_NUM_SEQS - len(turns)), dtype=np.int32)
        dtypes = jnp.dtype(self.layout.conv_dtype), np.float32, np.float32
        inputs = [x.astype(dtype) for x, dtype in zip(self.draw(self.tokens), dtypes, strict=True)]
        for x in inputs:
            x[starts[-1] :] = np.nan
        # Padding sequences point at a live request index and state slot.
        table = np.ones((6, MAX_NUM_SEQS), np.int32)
        for seq, turn in enumerate(turns):
            table[:, seq] = self.extend(turn, [x[starts[seq] : starts[seq + 1]] for x in inputs], seq >= len(decodes))
        batch = RaggedBatch(starts, *table[:2], np.int32(len(decodes)), np.int32(len(turns)), self.decode_tokens)
        qkv, log_decay, beta = inputs
        out, self.cache = self.function(
            before,
            qkv,
            conv_weight=self.weight,
            log_decay=log_decay,
            beta=beta,
            layer=np.int32(LAYER),
            batch=batch,
            slots=StateSlots(*table[2:]),
        )

        out = np.asarray(out)
        assert out.dtype == qkv.dtype
        assert not out[starts[-1] :].any()
        for turn, (start, stop) in zip(turns, itertools.pairwise(starts), strict=False):
            self.check(turn, out[start:stop])
        written = [turn.write for turn in turns if turn.write]
        self.check_unchanged(before, ("states", "conv"), but=written)
        self.check_unchanged(before, self.layout.request_arrays(1), but=[turn.sequence.req_idx for turn in decodes])

    def extend(self, turn, inputs, is_prefill):
        sequence = turn.sequence
        context = len(turn.sequence.qkv)
        for name, x in zip(("qkv", "log_decay", "beta"), inputs, strict=True):
            setattr(sequence, name, np.concatenate([getattr(sequence, name), x.astype(np.float64)]))
        if is_prefill:
            turn.write_at = context + turn.length
        else:
            assert context + turn.length - sequence.stored <= self.layout.replay_tokens
        entries = context, sequence.req_idx, sequence.state_slot, sequence.stored
        if turn.write_at is None:
            return *entries, 0, sequence.stored
        sequence.state_slot = turn.write = turn.write or sequence.state_slot
        sequence.stored = turn.write_at
        return *entries, turn.write, turn.write_at

    def check(self, turn, out):
        expected, state, window = self.recur(turn.sequence, len(turn.sequence.qkv))
        assert error(out, expected[-turn.length :]) < self.limit
        if turn.write:
            if turn.write_at < len(expected):
                _, state, window = self.recur(turn.sequence, turn.write_at)
            assert error(np.asarray(self.cache.states)[LAYER, turn.write][None], state[None]) < self.limit
            conv = unfold(np.asarray(self.cache.conv)[LAYER, turn.write], self.layout.conv_channels)
            np.testing.assert_array_equal(conv.astype(np.float64), window)

    def check_unchanged(self, before, names, *, but):
        for name in names:
            old, new = (np.asarray(getattr(cache, name)).view(np.uint8) for cache in (before, self.cache))
            changed = (old != new).reshape(*old.shape[:2], -1).any(axis=2)
            assert {(layer, index) for layer, index in np.argwhere(changed)} <= {(LAYER, index) for index in but}


@pytest.fixture(params=FORMS)
def form(request):
    return request.param


def test_prompts_may_start_anywhere_and_be_split_anywhere(form):
    engine = Engine(form)
    a, b, c, d, e = (engine.admit(req_idx, state_slot=req_idx + 1) for req_idx in range(5))
    engine.step(prefills=[Turn(a, 1), Turn(b, 2), Turn(c, 141), Turn(d, 128), Turn(e, 32)])
    engine.step([Turn(e, 2)], [Turn(b, 1), Turn(d, 15), Turn(a, 127), Turn(c, 3)])


def test_an_empty_batch_returns_zeros_and_changes_no_bit(form):
    engine = Engine(form)
    engine.step(prefills=[Turn(engine.admit(req_idx=1, state_slot=1), 3)])
    engine.step()


def test_a_shared_state_slot_is_left_as_it_was(form):
    engine = Engine(form)
    first = engine.admit(req_idx=0, state_slot=1)
    engine.step(prefills=[Turn(first, 20)])
    second, third = (dataclasses.replace(first, req_idx=req_idx) for req_idx in (1, 2))
    engine.step([Turn(first, 2, write_at=21, write=2)], [Turn(second, 5, write=3), Turn(third, 1, write=4)])
    engine.step([Turn(third, 1), Turn(first, 3), Turn(second, 1)])


def test_a_used_replay_buffer_and_state_slot_leave_no_trace(form):
    engine = Engine(form)
    for prompt in (7, 1):
        sequence = engine.admit(req_idx=3, state_slot=2)
        engine.step(prefills=[Turn(sequence, prompt)])
        engine.step([Turn(sequence, 3)])
    engine.step([Turn(engine.admit(req_idx=3, state_slot=2), 2, write_at=1)])


def test_drafts_may_be_taken_back_and_states_written_at_any_pending_token(form):
    engine = Engine(form)
    random = np.random.default_rng(1)
    sequences = [engine.admit(req_idx, state_slot=req_idx + 1) for req_idx in range(4)]
    engine.step(prefills=[Turn(sequence, 1 + sequence.req_idx) for sequence in sequences])
    for _ in range(6):
        turns = []
        for sequence in random.permutation(sequences):
            context = len(sequence.qkv)
            full = sequence.stored + SMALL.replay_tokens
            stop = min(context + random.integers(1, 4), full)
            writes = stop == full or random.random() < 0.2
            write_at = random.integers(sequence.stored + (stop == full), stop + 1) if writes else None
            turns.append(Turn(sequence, stop - context, write_at))
        engine.step(turns)
        for turn in turns:
            turn.sequence.keep(max(len(turn.sequence.qkv) - random.integers(turn.length), turn.sequence.stored))


@pytest.mark.parametrize("layout", [SMALL, BFLOAT16], ids=["float32", "bfloat16"])
def test_tiny_decays_that_follow_huge_ones_are_kept(form, layout):
    engine = Engine(form, layout)
    draw = engine.draw

    def draw_with_extreme_decays(tokens):
        qkv, log_decay, beta = draw(tokens)
        return qkv, np.where(np.arange(tokens)[:, None] % 40 == 2, -3000, log_decay), beta

    engine.draw = draw_with_extreme_decays
    sequence = engine.admit(req_idx=0, state_slot=1)
    engine.step(prefills=[Turn(sequence, 150)])
    engine.step([Turn(sequence, 3)])
    engine.step([Turn(sequence, 2, write_at=155)])


@pytest.mark.parametrize("layout", [SMALL, BFLOAT16], ids=["float32", "bfloat16"])
def test_one_key_repeated_with_beta_near_one_stays_stable(form, layout):
    engine = Engine(form, layout)
    draw = engine.draw
    keys = 2 * layout.key_heads * layout.key_dim
    repeated = draw(1)[0][:, :keys]

    def draw_with_one_key(tokens):
        qkv, log_decay, beta = draw(tokens)
        qkv[:, :keys] = repeated
        return qkv, 1e-4 * log_decay, 1 - 1e-3 * beta

    engine.draw = draw_with_one_key
    if layout is BFLOAT16:
        # Each token undoes the last, so an output is a sum of a chunk's rounded terms that all but cancel.
        engine.limit = np.sqrt(CHUNK_TOKENS) * 2**-8
    sequence = engine.admit(req_idx=0, state_slot=1)
    engine.step(prefills=[Turn(sequence, 256)])
    engine.step([Turn(sequence, 3, write_at=259)])


def test_decoding_bfloat16_activations_keeps_the_state_exact_to_float32(form):
    engine = Engine(form, BFLOAT16)
    sequence = engine.admit(req_idx=0, state_slot=1)
    for write_at in (3, None, 9):
        engine.step([Turn(sequence, 3, write_at)])
    assert error(engine.cache.states[LAYER, 1], engine.recur(sequence, 9)[1]) < FLOAT32_ERROR


def test_either_form_continues_from_the_cache_that_the_other_left():
    engine = Engine("pallas")
    sequence = engine.admit(req_idx=0, state_slot=1)
    engine.step(prefills=[Turn(sequence, 4)])
    for form, write_at in [("reference", None), ("pallas", 7), ("reference", 10)]:
        engine.function = FORMS[form]
        engine.step([Turn(sequence, 2, write_at)])


def test_bfloat16_states_work_with_the_smallest_bucket_and_buffer(form):
    layout = dataclasses.replace(BFLOAT16, value_heads=2, replay_tokens=1, state_dtype="bfloat16")
    engine = Engine(form, layout, tokens=16, decode_tokens=1)
    a = engine.admit(req_idx=0, state_slot=1)
    b = engine.admit(req_idx=1, state_slot=2)
    engine.step(prefills=[Turn(a, 16)])
    engine.step([Turn(a, 1, write_at=17)], [Turn(b, 9)])
    engine.step([Turn(b, 1, write_at=10), Turn(a, 1, write_at=18)])


def step_and_shapes(layout, *, tokens=1024):
    """A loop over the layers, as the model has, and then its arguments."""
    function = functools.partial(pallas.gated_delta, target=Target())

    def step(cache, qkv, weight, gates, batch, slots):
        def run_layer(layer, carry):
            return function(
                carry[1], qkv, conv_weight=weight, log_decay=-gates, beta=gates, layer=layer, batch=batch, slots=slots
            )

        out = jnp.zeros((tokens, layout.value_heads * layout.value_dim), qkv.dtype)
        return jax.lax.fori_loop(0, layout.layers, run_layer, (out, cache))

    by_sequence = ArraySpec((64,), "int32")
    count = ArraySpec((), "int32")
    return (
        step,
        RecurrentCache(**layout.state_slot_arrays(65), **layout.request_arrays(64)),
        ArraySpec((tokens, layout.conv_channels), layout.conv_dtype),
        ArraySpec((layout.conv_taps, layout.conv_channels), "float32"),
        ArraySpec((tokens, layout.value_heads), "float32"),
        RaggedBatch(ArraySpec((65,), "int32"), by_sequence, by_sequence, count, count),
        StateSlots(by_sequence, by_sequence, by_sequence, by_sequence),
    )


@pytest.mark.compiler
@pytest.mark.parametrize(("conv_dtype", "state_dtype"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_the_397b_compiles_for_ironwood_and_copies_no_cache(conv_dtype, state_dtype):
    layout = dataclasses.replace(LARGEST, conv_dtype=conv_dtype, state_dtype=state_dtype)
    memory = compile_for_ironwood(*step_and_shapes(layout), donate_argnums=0).memory_analysis()
    assert memory.alias_size_in_bytes == 65 * layout.state_slot_bytes + 64 * layout.request_bytes
    assert memory.temp_size_in_bytes < 2**26


@pytest.mark.compiler
@pytest.mark.parametrize(("key_heads", "value_heads", "replay_tokens"), [(2, 2, 1), (2, 8, 5), (4, 12, 32)])
def test_the_layout_counts_every_byte_of_hbm(key_heads, value_heads, replay_tokens):
    layout = dataclasses.replace(LARGEST, key_heads=key_heads, value_heads=value_heads, replay_tokens=replay_tokens)
    memory = compile_for_ironwood(lambda cache: cache, cache_specs(layout), donate_argnums=0).memory_analysis()
    assert memory.argument_size_in_bytes == STATE_SLOTS * layout.state_slot_bytes + MAX_NUM_SEQS * layout.request_bytes


@pytest.mark.parametrize(
    ("change", "tokens", "message"),
    [
        ({"key_dim": 64}, 16, "not 64 x 128; use"),
        ({"value_heads": 256}, 16, "at most 128 value heads .* use the reference"),
        ({"value_heads": 128, "conv_dtype": "float32"}, 16, "MiB of VMEM .* pass qkv in bfloat16"),
        ({}, 24, "multiple of 16"),
    ],
)
def test_shapes_that_the_kernel_cannot_take_are_refused_with_a_remedy(change, tokens, message):
    step, *specs = step_and_shapes(dataclasses.replace(LARGEST, **change), tokens=tokens)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(step, *jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, spec.dtype), specs))


def test_the_reference_takes_other_head_sizes_and_tap_counts():
    engine = Engine("reference", dataclasses.replace(SMALL, key_dim=48, value_dim=48, conv_taps=2), tokens=16)
    sequence = engine.admit(req_idx=0, state_slot=1)
    engine.step(prefills=[Turn(sequence, 9)])
    engine.step([Turn(sequence, 3)])
    engine.step([Turn(sequence, 2, write_at=13)])
