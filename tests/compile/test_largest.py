"""The 2.4T model's steps lower for Ironwood. No compiler has seen them, so the experts' VMEM is counted here."""

import re
from functools import partial

import jax
import pytest
from jax.extend.core import jaxprs_in_params

from tests.deployments import config_folder
from tests.largest import LARGEST_CONFIG, SMALLEST_SLICE
from tests.slices import describe_slice
from vllm_ironwood.costs.experts import SPILL_BYTES
from vllm_ironwood.kernels.experts import pallas
from vllm_ironwood.parallel.mesh import mesh_for
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.deployment import choose_deployment, size_pools
from vllm_ironwood.runner.programs import Signatures, define_programs
from vllm_ironwood.specs.chip import TPU7X
from vllm_ironwood.specs.layout import Layout

pytestmark = pytest.mark.thorough


def peak_vmem_bytes(jaxpr):
    """Of the buffers that a kernel and its nested scopes declare. Scopes that follow each other share their room."""

    def peak(equation, inner):
        declared = {"pallas_call": inner.invars, "run_scoped": inner.invars}.get(equation.primitive.name, [])
        buffers = [ref.aval for ref in declared if str(ref.aval.memory_space).lower().endswith("vmem")]
        return sum(buffer.size * buffer.dtype.itemsize for buffer in buffers) + peak_vmem_bytes(inner)

    return max((peak(each, inner) for each in jaxpr.eqns for inner in jaxprs_in_params(each.params)), default=0)


@pytest.mark.parametrize(("bucket", "exchange"), [(128, "reduce_scatter"), (8192, "all_to_all")])
def test_with_default_flags_decode_and_prefill_lower_and_their_experts_fit_vmem(
    tmp_path, monkeypatch, bucket, exchange
):
    kernel = pallas.routed_experts
    peaks = []

    def counted(*arrays, target, **where):
        peaks.append(peak_vmem_bytes(jax.make_jaxpr(partial(kernel, target=target))(*arrays, **where).jaxpr))
        return kernel(*arrays, target=target, **where)

    monkeypatch.setattr(pallas, "routed_experts", counted)
    config = serve_config(config_folder(tmp_path, LARGEST_CONFIG), [])
    devices = describe_slice(SMALLEST_SLICE)
    deployment, _ = choose_deployment(config, devices)
    assert deployment.layout == Layout(8, 8)
    assert bucket in (deployment.padded(deployment.max_num_seqs), deployment.max_tokens)

    memory = size_pools(config, deployment, on_tpu=True)
    mesh = mesh_for(deployment, devices).abstract_mesh
    shapes = Signatures.of(deployment, mesh, pages=memory.pages, state_slots=memory.state_slots)
    text = define_programs(deployment, mesh, shapes)[f"forward_{bucket}"]().as_text()
    assert {"routed_experts", "attention", exchange} <= set(re.findall(r'kernel_name = "(\w+)"', text))
    assert "block_scaled_projection" not in text  # only the routed experts are quantised
    # Gate and up's buffers alone are a quarter of VMEM, so less would be a miscount.
    assert TPU7X.vmem_bytes // 4 < min(peaks)
    assert max(peaks) <= TPU7X.vmem_bytes - SPILL_BYTES
