"""The 397B at full depth, through the real compiler."""

from collections import Counter
from dataclasses import replace

import jax
import pytest

from tests.compile.flagship_decode import PAGES, SLOTS, compiled_decode
from tests.compile.hlo_arrays import results_of
from tests.compile.overlap import overlaps
from tests.deployments import WITH_TOWER, config_folder, deploy
from tests.kernels.instruments import compile_for_ironwood, ironwood_devices
from vllm_ironwood.compilation.hlo import parse, walk
from vllm_ironwood.compilation.report import check_room
from vllm_ironwood.costs.memory import encoding_bytes, weight_bytes
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.deployment import size_pools
from vllm_ironwood.runner.programs import Signatures, define_programs
from vllm_ironwood.specs.chip import TPU7X

pytestmark = pytest.mark.compiler

XLA_NAMES = {"float32": "f32", "bfloat16": "bf16", "float8_e4m3fn": "f8e4m3fn", "int32": "s32"}
MOVES_NOTHING = ("parameter", "get-tuple-element", "tuple", "bitcast", "while", "conditional")


def copies(text, stacks):
    """Operations that leave in HBM a second copy of one of `stacks`, or of one layer of it, of a million numbers."""
    shapes = set()
    for stack in jax.tree.leaves(stacks):
        dtype = XLA_NAMES[stack.dtype.name]
        shape = stack.sharding.shard_shape(stack.shape)
        shapes |= {(dtype, shape), (dtype, shape[1:]), (dtype, (1, *shape[1:]))}
    return [
        operation.name
        for operation, _ in walk(parse(text))
        # A prefetch into VMEM names its source among its results; where it ends up shows when it is done.
        if not (operation.kernel or operation.opcode in MOVES_NOTHING or operation.opcode.endswith("-start"))
        if any(a.in_hbm and a.size > 10**6 and (a.dtype, a.shape) in shapes for a in results_of(operation))
    ]


@pytest.fixture(scope="module")
def decode():
    return compiled_decode()


def test_no_weight_or_cache_is_copied(decode):
    assert copies(decode.text, (decode.shapes.weights, decode.shapes.caches)) == []


def test_blocks_move_to_and_from_the_host_without_a_copy_of_their_pool(decode):
    deployment = replace(decode.deployment, pages_per_move=32)
    mesh = decode.shapes.scalar.sharding.mesh
    programs = define_programs(deployment, mesh, decode.shapes)
    for kind, batch_bytes in [("pages", 32 * decode.plan.page_bytes), ("states", decode.plan.state_slot_bytes)]:
        for way in ("read", "write"):
            memory = programs[f"{way}_{kind}"]().compile().memory_analysis()
            new_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
            assert new_bytes < (1.01 if way == "read" else 0.1) * batch_bytes


def test_a_copy_would_be_noticed():
    sharding = jax.sharding.make_single_device_sharding(ironwood_devices()[0])
    stack = jax.ShapeDtypeStruct((4, 8192, 8192), "bfloat16", sharding=sharding)
    assert copies(compile_for_ironwood(lambda stack: stack.at[0, 0, 0].set(1), stack).as_text(), stack)


def test_the_caches_are_updated_in_place(decode):
    pools = PAGES * decode.plan.page_bytes + SLOTS * decode.plan.state_slot_bytes
    assert decode.memory.alias_size_in_bytes > pools
    assert decode.memory.output_size_in_bytes - decode.memory.alias_size_in_bytes < 2**24


def test_the_arithmetic_agrees_with_the_compiler_on_memory(decode):
    held = decode.plan.total_bytes - decode.plan.reserve_bytes
    assert decode.memory.argument_size_in_bytes == pytest.approx(held, rel=0.005)
    assert decode.memory.temp_size_in_bytes < decode.plan.reserve_bytes / 2


@pytest.mark.thorough
def test_the_largest_image_compiles_and_fits_beside_the_397b(tmp_path):
    config = serve_config(config_folder(tmp_path, WITH_TOWER), [])
    deployment, mesh = deploy(config, ironwood_devices())
    plan = size_pools(config, deployment, on_tpu=True)
    shapes = Signatures.of(deployment, mesh, pages=plan.pages, state_slots=plan.state_slots)
    compiled = define_programs(deployment, mesh, shapes)["encode_65536"]().compile()
    check_room([compiled], plan, TPU7X)
    assert compiled.memory_analysis().temp_size_in_bytes < encoding_bytes(deployment)
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes.weights.vision)) == weight_bytes(
        deployment, under="vision."
    )


def test_a_program_whose_scratch_has_no_room_is_refused(decode):
    held = decode.plan.total_bytes - decode.plan.reserve_bytes
    check_room([decode.compiled], decode.plan, TPU7X)
    with pytest.raises(ValueError, match="GiB of scratch is more than the"):
        check_room([decode.compiled], decode.plan, replace(TPU7X, hbm_bytes=held))


def test_every_layer_runs_our_kernels_and_only_the_experts_exchange_anything(decode):
    runs = Counter()
    for operation, count in walk(parse(decode.text)):
        runs[operation.kernel or operation.collective] += count
    assert (runs["gated_delta_decode"], runs["attention"], runs["routed_experts"]) == (45, 15, 60)
    assert (runs["all-gather"], runs["reduce_scatter"]) == (60, 60)
    # The one collective outside the layers sums the embedding's slices.
    assert runs["reduce-scatter"] + runs["all-reduce"] + runs["all-to-all"] + runs["collective-permute"] == 1


def test_the_shared_expert_works_while_the_tokens_travel(decode):
    one_matrix = 2 * 64 * 4096 * 1024
    assert [overlap.flops >= one_matrix for overlap in overlaps(parse(decode.text))] == [True, True]
