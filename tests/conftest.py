import atexit
import gc
import operator
import os
import shutil
import sys
import tempfile
from importlib.util import find_spec
from unittest import mock

import pytest

if "PYTEST_XDIST_WORKER" not in os.environ:  # the workers share their parent's
    os.environ["VLLM_CACHE_ROOT"] = tempfile.mkdtemp(prefix="ironwood-tests-")
    atexit.register(shutil.rmtree, os.environ["VLLM_CACHE_ROOT"], ignore_errors=True)
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="tpu7x-8",
    TPU_WORKER_HOSTNAMES="localhost",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    VLLM_PLUGINS="ironwood",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",  # torch's threads spin while they wait, which starves the simulated devices
)

HAS_COMPILER = find_spec("libtpu") is not None
if not HAS_COMPILER:  # the flags would reach libtpu too
    # Most of the tests' programs take longer to optimise than to run. Level 0 would slow the long runs too much.
    quick_compiles = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
    os.environ["XLA_FLAGS"] = f"{quick_compiles} {os.environ.get('XLA_FLAGS', '')}"

# Importing and tracing make millions of objects that stay, and at the default of 700 the collector keeps visiting them.
gc.set_threshold(50_000)

NO_COMPILER = "libtpu, the TPU compiler, is not installed"
# These start first, so that a run ends on short groups of tests and neither worker waits long for the other.
SLOW_FOLDERS = ("engine", "server", "doctor", "demo", "model", "kernels", "compile")


def pytest_addoption(parser):
    parser.addoption("--accept-hashes", action="store_true", help="for `make test-compiler`: record what compiles")


def pytest_configure(config):
    # xdist would start the groups with the most tests first, but the slowest groups have few.
    config.option.loadscopereorder = False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    order = {folder: index for index, folder in enumerate(SLOW_FOLDERS)}
    items.sort(key=lambda item: order.get(item.path.parent.name, len(order)))
    without_compiler = pytest.mark.skipif(not HAS_COMPILER, reason=NO_COMPILER)
    for item in items:
        if item.get_closest_marker("compiler"):
            item.add_marker(without_compiler)
        # Tests that share an engine or a compiled program go to one worker.
        folder = item.path.parent.name
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(folder if folder == "engine" else f"{folder}/{item.path.stem}"))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    """A green run must not pass for one that went through the compiler, so this comes last."""
    yield
    if count := sum(NO_COMPILER in str(report.longrepr) for report in terminalreporter.stats.get("skipped", ())):
        terminalreporter.write_line(
            f"Skipped {count} of the tests because {NO_COMPILER}. `make test-compiler` installs it and runs them.",
            yellow=True,
        )


@pytest.fixture(scope="session", autouse=True)
def _inspect_model_classes_in_this_process():
    """vLLM inspects each model class in a new process, which imports vLLM again, only to keep CUDA out of this one.

    Our text class still goes that way, which shows that a new process can import the module of all our classes.
    """
    if "vllm" not in sys.modules:
        yield
        return
    from vllm.model_executor.models import registry

    from vllm_ironwood.plugin import MODEL_CLASSES

    inspect = registry._LazyRegisteredModel.inspect_model_cls

    def inspect_here(model):
        if model.class_name == MODEL_CLASSES["Qwen3_5MoeForCausalLM"]:
            return inspect(model)
        with mock.patch.object(registry, "_run_in_subprocess", operator.call):
            return inspect(model)

    with mock.patch.object(registry._LazyRegisteredModel, "inspect_model_cls", inspect_here):
        yield


@pytest.fixture(autouse=True)
def _thaw_vllms_variables():
    """An engine freezes them for its whole process, and later tests set their own."""
    yield
    if envs := sys.modules.get("vllm.envs"):
        envs.disable_envs_cache()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A small FP8 mixture in the layout of the published 397B."""
    from tests.oracle import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("fp8"), fp8=True, with_vision=True, with_draft=True)
