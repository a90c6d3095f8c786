import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src import cloud_tpu_init
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import NamedSharding, PartitionSpec

from tests.deployments import deployment_of
from tests.kernels.instruments import ironwood_devices
from tests.small import small_config
from vllm_ironwood.compilation import cache_key, program_cache
from vllm_ironwood.compilation.program_cache import ProgramCache
from vllm_ironwood.compilation.topology import compile_only_devices
from vllm_ironwood.costs.memory import plan_memory
from vllm_ironwood.parallel.mesh import make_mesh


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    deployment, mesh = deployment_of(tmp_path_factory.mktemp("config"), small_config(), "-dp 2")
    return {"deployment": deployment, "mesh": mesh, "memory": plan_memory(deployment, pages=9, state_slots=5)}


@pytest.fixture
def start(served, tmp_path):
    """Plays a server's start. Returns whether the program was compiled, having checked that it is right."""

    def start(folder=tmp_path, **changes):
        cache = ProgramCache(folder, **served | changes)
        mesh = (served | changes)["mesh"]
        x = jax.device_put(np.arange(8.0), NamedSharding(mesh, PartitionSpec("dp")))
        assert cache.get("total", lambda: jax.jit(lambda x: {"sum": x.sum()}).lower(x))(x) == {"sum": 28}
        return bool(cache.compiled)

    return start


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(logging.getLogger("vllm.ironwood"), "warning", lambda text, *values: seen.append(text % values))
    return seen


def test_only_the_first_start_of_each_deployment_compiles(start, served, warnings):
    others = [
        {"deployment": replace(served["deployment"], max_num_seqs=3)},
        {"memory": replace(served["memory"], pages=10)},
        {"mesh": make_mesh(jax.devices()[2:], dp=2, tp=1)},
    ]
    assert [start(**changes) for changes in [{}, *others] * 2] == [True] * 4 + [False] * 4
    assert not warnings


def test_simulated_hosts_run_a_loaded_program_even_if_they_compiled_it_and_cannot_store_it(start, tmp_path):
    (tmp_path / "file").touch()
    with mock.patch.object(ProgramCache, "_deserialise", autospec=True, side_effect=ProgramCache._deserialise) as load:
        assert start() and not load.called
        with mock.patch.object(program_cache, "jax", mock.Mock(config=jax.config, process_count=lambda: 2)):
            assert start(tmp_path / "file") and load.called


def test_a_program_that_jaxs_own_cache_holds_is_stored_whole(start, tmp_path, request):
    settings = {"jax_compilation_cache_dir": str(tmp_path / "jax"), "jax_persistent_cache_min_compile_time_secs": 0}
    for name, value in (settings | {"jax_enable_compilation_cache": True}).items():
        request.addfinalizer(partial(jax.config.update, name, getattr(jax.config, name)))
        jax.config.update(name, value)
    compilation_cache.reset_cache()
    assert [start(tmp_path / folder) for folder in ("one", "other", "other")] == [True, True, False]


@pytest.mark.parametrize(
    "spoil", [lambda data: b"", lambda data: data[:40], lambda data: data[:-9], lambda data: data[:-1] + b"?"]
)
def test_a_damaged_or_half_written_entry_is_rebuilt_with_a_warning(start, tmp_path, warnings, spoil):
    start()
    (entry,) = tmp_path.rglob("*.program")
    entry.write_bytes(spoil(entry.read_bytes()))
    assert (start(), start()) == (True, False)
    (warning,) = warnings
    assert "damaged or cut short" in warning


@pytest.mark.parametrize("part", ["vllm-ironwood", "jax", "source", "format"])
def test_a_stale_entry_is_rebuilt_with_a_warning_and_kept_for_a_rollback(start, monkeypatch, warnings, part):
    start()
    with monkeypatch.context() as patch:
        patch.setattr(program_cache, "toolchain", lambda mesh: cache_key.toolchain(mesh) | {part: "newer"})
        assert (start(), start()) == (True, False)
    assert not start()
    assert warnings == [f"Compiling total again: its stored program is stale, in {part}."]


def test_servers_that_start_together_share_a_folder_which_may_then_be_moved(start, tmp_path, warnings):
    with ThreadPoolExecutor(4) as threads:
        assert any(list(threads.map(start, [tmp_path / "built"] * 4)))
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 1
    assert not start(Path(shutil.move(tmp_path / "built", tmp_path / "mounted")))
    assert not warnings


def test_a_folder_that_cannot_be_written_costs_only_a_warning(start, tmp_path, warnings):
    (tmp_path / "file").touch()
    assert start(tmp_path / "file" / "below")
    assert "a folder that can be written" in warnings[-1]


@pytest.mark.compiler
def test_a_described_topology_has_the_key_of_the_host_that_it_describes(served):
    described = make_mesh(ironwood_devices(), dp=8, tp=1)
    host = [
        SimpleNamespace(
            platform="tpu", device_kind="TPU7x", id=id, coords=(id // 2 % 2, id // 4, 0), core_on_chip=id % 2
        )
        for id in range(8)
    ]
    real = SimpleNamespace(devices=np.array(host), shape=described.shape)
    assert cache_key.subject(**served | {"mesh": real}) == cache_key.subject(**served | {"mesh": described})


@pytest.mark.compiler
def test_a_cpu_machine_has_the_toolchain_that_jax_sets_up_on_a_tpu_host(monkeypatch):
    def toolchain_after(set_up):
        with mock.patch.dict(os.environ, JAX_FORCE_TPU_INIT="1"):
            os.environ.pop("LIBTPU_INIT_ARGS", None)
            set_up()
            return cache_key.toolchain(mesh)

    mesh = make_mesh(ironwood_devices(), dp=8, tp=1)
    monkeypatch.setattr(cloud_tpu_init, "config", mock.MagicMock())
    monkeypatch.setattr(cloud_tpu_init, "running_in_cloud_tpu_vm", False)
    on_the_host = toolchain_after(cloud_tpu_init.cloud_tpu_init)
    assert toolchain_after(lambda: compile_only_devices("tpu7x:2x2x1")) == on_the_host
    assert toolchain_after(lambda: None) != on_the_host
