"""What the full form does on a TPU, as far as that can be seen without one."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest
from jax.profiler import ProfileData

from tests.deployments import deployment_of
from tests.doctor.stand_ins import replace_kernels
from tests.flagship import flagship_config
from tests.slices import describe_slice
from vllm_ironwood.doctor import timing
from vllm_ironwood.doctor.case import Case
from vllm_ironwood.doctor.report import as_markdown, describe_host, make_report
from vllm_ironwood.doctor.survey import examine, flagship_deployment, plan_survey
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.kernels.select import select_kernels
from vllm_ironwood.parallel.mesh import make_mesh
from vllm_ironwood.specs.chip import TPU7X
from vllm_ironwood.specs.codecs import CODECS


def host(kind="TPU7x"):
    own = {"device_kind": kind, "memory_stats": lambda: {"bytes_limit": 2**36}}
    return [SimpleNamespace(**vars(device) | own) for device in describe_slice()]


def profile(*planes):
    def plane(name, line, microseconds):
        events = " ".join(f"events {{ duration_ps: {count * 10**6} }}" for count in microseconds)
        return f'planes {{ name: "{name}" lines {{ name: "{line}" {events} }} }}'

    return ProfileData.from_text_proto(" ".join(plane(*parts) for parts in planes))


def test_its_deployment_is_the_one_that_vllm_serve_makes_of_the_397b(tmp_path):
    served, _ = deployment_of(tmp_path, flagship_config(), devices=describe_slice())
    assert flagship_deployment(describe_slice()) == served


def test_every_operation_with_a_pallas_form_is_checked_on_every_kind_of_step():
    kernels = select_kernels("pallas", chip=TPU7X)
    pallas = [name for name, function in vars(kernels).items() if "target" in getattr(function, "keywords", ())]
    pallas.remove("append_pages")  # the first of the two calls that paged_attention makes
    planned = {(case.kernel, case.workload.name) for case in plan_survey(describe_slice())}
    assert planned == {(kernel, step) for kernel in pallas for step in ("decode", "prefill", "mixed")}


@pytest.mark.parametrize("devices", [host("TPU v5"), describe_slice("tpu7x:2x4x1")])
def test_another_tpu_or_a_larger_slice_is_refused(devices):
    with pytest.raises(ValueError, match="use one host of tpu7x"):
        flagship_deployment(devices)


def test_the_time_is_the_median_call_of_the_quickest_tpu():
    others = ("/device:TPU:2", "XLA Ops", [1]), ("/host:CPU", "XLA Modules", [1]), ("/device:TPU:3", "XLA Modules", [])
    tpus = ("/device:TPU:0", "XLA Modules", [90, 20, 70]), ("/device:TPU:1", "XLA Modules", [10, 80, 30])
    assert timing.median_seconds(profile(*tpus, *others)) == 30e-6
    assert timing.median_seconds(profile(*others)) is None


def test_a_passing_kernel_is_profiled_and_reported_beside_its_floor(monkeypatch):
    """The profiler runs for real, and sees no TPU; the clock's reading is then supplied."""
    replace_kernels(monkeypatch)
    deployment = replace(flagship_deployment(jax.devices()), kernels="pallas", max_num_seqs=4)
    case = Case("paged_attention", deployment, make_mesh(jax.devices(), dp=2, tp=1), Workload.decode(deployment))
    finding = examine(case, on_hang=print)
    assert (finding.result, finding.seconds) == ("ok", None)
    assert "Not timed" in finding.note
    # Four sequences of 8,192 keys and values, in two bfloat16 heads of 256.
    assert finding.floor_seconds == pytest.approx(4 * 8192 * 2 * 2 * 256 * 2 / 3.7e12, rel=0.001)

    markdown = " ".join(as_markdown(make_report(describe_host(host()), [replace(finding, seconds=25e-6)])).split())
    assert "| 25.0 | 18.1 |" in markdown
    assert "Topology: 2x2x1" in markdown
    assert "| 7 | TPU7x | [1, 1, 0] | 1 | 64.00 GiB |" in markdown


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if "k8v4" in name else pytest.mark.thorough) for name in CODECS]
)
def test_the_check_of_each_turboquant_format_passes_a_sound_kernel(monkeypatch, name):
    replace_kernels(monkeypatch)
    served = flagship_deployment(jax.devices())
    deployment = replace(served, paged=replace(served.paged, dtype=name))
    workload = Workload.mixed(deployment, context=300)
    case = Case("paged_attention", deployment, make_mesh(jax.devices(), dp=2, tp=1), workload)
    assert examine(case, on_hang=print).result == "ok"
