import concurrent.futures
import logging
import queue
import threading
from types import SimpleNamespace

import jax
import pytest

from tests.engines import Engine
from vllm_ironwood.checkpoint import load
from vllm_ironwood.compilation import compiler
from vllm_ironwood.compilation.compiler import Compilation
from vllm_ironwood.demo import MODEL_FOLDER

PATIENCE_SECONDS = 60  # tells a hang from a slow machine


def test_the_log_counts_the_programs_and_names_one_that_takes_long(monkeypatch):
    lines = queue.Queue()
    may_end = threading.Event()
    monkeypatch.setattr(logging.getLogger("vllm.ironwood"), "info", lambda text, *values: lines.put(text % values))
    monkeypatch.setattr(compiler, "REPORT_SECONDS", 0.01)
    cache = SimpleNamespace(get=lambda name, lower: lower(), compiled=["quick", "slow"])

    def wait_for(start):
        assert any(lines.get(timeout=PATIENCE_SECONDS).startswith(start) for _ in range(5000))

    programs = {"quick": lambda: 1, "slow": lambda: may_end.wait(PATIENCE_SECONDS)}
    with Compilation(cache, programs) as compiling:
        wait_for("1 of 2 programs are ready. Compiled quick in ")
        wait_for("1 of 2 programs are ready. Still at work on slow (")
        may_end.set()
        assert compiling.wait() == {"quick": 1, "slow": True}
    wait_for("2 of 2 programs are ready. Compiled slow in ")


def test_without_a_cache_every_program_is_compiled_and_timed():
    programs = {"double": lambda: jax.jit(lambda x: 2 * x).lower(0), "negate": lambda: jax.jit(lambda x: -x).lower(0)}
    with Compilation(None, programs) as compiling:
        assert {name: program(3) for name, program in compiling.wait().items()} == {"double": 6, "negate": -3}
    assert compiling.seconds.keys() == programs.keys()


def test_a_program_that_fails_to_compile_stops_the_weights_from_loading(monkeypatch):
    def once_all_have_ended(self, name, lower):
        concurrent.futures.wait(self._futures.values())
        return dict  # in place of each loading program

    monkeypatch.setattr("vllm_ironwood.plugin.worker.checkpoint.loading_programs", lambda *_: {})
    monkeypatch.setattr("vllm_ironwood.plugin.worker.worker.define_programs", lambda *_: {"forward_16": lambda: 1 / 0})
    monkeypatch.setattr(Compilation, "get", once_all_have_ended)
    monkeypatch.setattr(load, "_place_batch", pytest.fail)
    with pytest.raises(ZeroDivisionError):
        Engine(MODEL_FOLDER, language_model_only=True)
