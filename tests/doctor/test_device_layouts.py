"""A TPU lays out arrays as it likes. Here the CPU is made to do so too."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding

from tests.deployments import deployment_of
from tests.engines import HOST_BYTES, Engine, assert_right, greedy, tokens
from tests.oracle import FLOAT32_LIMIT, write_checkpoint
from tests.small import small_config
from vllm_ironwood.compilation.device_layouts import Relayout, accepting_any_layout
from vllm_ironwood.doctor.case import Case
from vllm_ironwood.doctor.compare import largest_difference
from vllm_ironwood.doctor.survey import flagship_deployment
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.parallel.mesh import mesh_for
from vllm_ironwood.plugin.transfer.handover.transport import Transport
from vllm_ironwood.runner.host.blocks import kinds_of
from vllm_ironwood.specs.chip import GIB


def column_major(shape, sharding):
    return Format(Layout(tuple(reversed(range(shape.ndim)))), sharding)


def lower_column_major(mesh, jitted, *shapes):
    """In place of `lower_for`: all that the program takes and returns has its axes in reverse."""
    traced = jitted.trace(*shapes)
    results, tree = jax.tree.flatten(traced.out_info)
    shardings = [NamedSharding(mesh, spec) for spec in traced.jaxpr.eqns[-1].params["out_specs"]]
    return jax.jit(
        jitted,
        in_shardings=jax.tree.map(lambda shape: column_major(shape, shape.sharding), shapes),
        out_shardings=jax.tree.unflatten(tree, map(column_major, results, shardings)),
        donate_argnums=(0,) if traced.donate_argnums else (),
        keep_unused=True,
    ).lower(*shapes)


@pytest.mark.parametrize("order", [(1, 2, 0), (2, 1, 0), (0, 2, 1)])
def test_the_check_reads_an_array_that_is_not_row_major_rightly(order):
    def on_device(values, order):
        array = jnp.asarray(values, jnp.bfloat16)
        return jax.device_put(array, Format(Layout(order), array.sharding)), None

    right = np.random.default_rng(0).normal(size=(2048, 16, 72))
    wrong = right.copy()
    wrong[1234] *= 2
    assert not np.asarray(on_device(right, order)[0]).flags.c_contiguous
    assert largest_difference(on_device(right, order), on_device(right, order)).error == 0
    assert largest_difference(on_device(right, order), on_device(right, (0, 1, 2))).error == 0
    assert largest_difference(on_device(wrong, order), on_device(right, order)) == (1, "output[1234] on device 0")


def test_the_check_passes_a_sound_kernel_whose_program_takes_other_layouts_than_device_put_gives():
    deployment = flagship_deployment(jax.devices())
    mesh = mesh_for(deployment, jax.devices())
    case = Case("reduce_scatter", deployment, mesh, Workload.mixed(deployment))

    def compile_column_major(name, lower):
        (_, inputs), _ = lower().args_info
        format = column_major(case.trial.inputs["x"], case.sharding)
        scatter = jax.shard_map(
            lambda cache, inputs: (jax.lax.psum_scatter(inputs["x"], mesh.axis_names, tiled=True), cache),
            mesh=mesh,
            in_specs=case.sharding.spec,
            out_specs=case.sharding.spec,
        )
        shapes = {"x": jax.ShapeDtypeStruct(inputs["x"].shape, inputs["x"].dtype)}
        return jax.jit(scatter, in_shardings=(None, format), out_shardings=(format, None)).lower(None, shapes).compile()

    def compile(name, lower):
        return lower().compile() if name.endswith("reference") else compile_column_major(name, lower)

    assert case.compare(case.compile(compile, on_hang=print), on_hang=print).error == 0


def test_with_default_layouts_nothing_is_wrapped_or_copied():
    x = jax.device_put(np.ones((3, 4), np.float32), jax.devices()[0])
    programs = {"double": jax.jit(lambda x, unread: 2 * x).lower(x, x).compile()}
    assert accepting_any_layout(programs)["double"] is programs["double"]
    assert Relayout((x, x), programs["double"].input_formats[0]).there((x, x))[0] is x


@pytest.mark.thorough
def test_an_engine_whose_programs_use_other_layouts_gives_right_answers(tmp_path, monkeypatch):
    """The weights, the state and each step's inputs come in the default layout. The second start loads its programs."""
    monkeypatch.setattr("vllm_ironwood.runner.programs.lower_for", lower_column_major)
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "hidden_size": 128}
    checkpoint = write_checkpoint(tmp_path, **layers)

    def start():
        pools = {"block_size": 128, "num_gpu_blocks_override": 6, "kv_offloading_size": HOST_BYTES / GIB}
        return Engine(tmp_path, **pools, additional_config={"compile_cache": str(tmp_path / "programs")})

    start()
    engine = start()
    assert not engine.worker.cache.compiled
    assert engine.runner.caches.pages.pages.format.layout.major_to_minor[-1] == 0
    assert engine.runner.weights.attention.out.values.format.layout.major_to_minor == (2, 1, 0)

    prompt = tokens(np.random.default_rng(0), 140)
    first, scored = engine.generate((prompt, greedy(3, logprobs=3)), (prompt[::-1][:9], greedy(1, prompt_logprobs=2)))
    engine.fill_caches_with_nan()
    (restored,) = engine.generate((prompt, greedy(3)))
    assert restored.num_cached_tokens == 128
    assert_right(checkpoint, [first, scored, restored])
    head, *rest = scored.prompt_token_ids
    found = [logprobs[token].logprob for logprobs, token in zip(scored.prompt_logprobs[1:], rest, strict=True)]
    true = checkpoint.logprobs([head], rest)[np.arange(len(rest)), rest]
    assert np.abs(true - found).max() < FLOAT32_LIMIT


def test_blocks_that_are_not_row_major_reach_another_server_unchanged(tmp_path):
    deployment, _ = deployment_of(tmp_path, small_config(), "--kv-offloading-size 1")
    rng = np.random.default_rng(0)
    blocks = [
        {name: np.asfortranarray(rng.normal(size=spec.shape).astype(spec.dtype)) for name, spec in kind.whole.items()}
        for kind in kinds_of(deployment)
    ]
    prefill, decode = (Transport("127.0.0.1", deployment) for _ in range(2))
    posted = prefill.post(blocks, seconds=60)
    pulled = decode.pull(f"127.0.0.1:{prefill.port}", posted, pages=1, seconds=60, wait=lambda: time.sleep(0.01))
    jax.tree.map(np.testing.assert_array_equal, pulled, blocks)
