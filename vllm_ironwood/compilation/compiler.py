"""Loads or compiles programs side by side, and logs how far it has got."""

import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Self

from jax.stages import Compiled

from vllm_ironwood.compilation.lowering import Lower, compile_program
from vllm_ironwood.compilation.program_cache import ProgramCache
from vllm_ironwood.log import logger

REPORT_SECONDS = 20


class Compilation:
    """It starts on entry, in the order given. On exit those not begun are dropped; the others cannot be stopped.

    Without a cache, every program is compiled.
    """

    def __init__(self, cache: ProgramCache | None, programs: Mapping[str, Lower]) -> None:
        self.seconds: dict[str, float] = {}  # that each program took, once it is ready
        self._cache = cache
        self._compile = cache.get if cache else compile_program
        self._programs = programs
        self._threads = ThreadPoolExecutor(os.cpu_count(), "ironwood-compile")
        self._lock = threading.Lock()
        self._start_times: dict[str, float] = {}
        self._has_ended = threading.Event()

    def __enter__(self) -> Self:
        self._futures = {name: self._threads.submit(self._build, name) for name in self._programs}
        threading.Thread(target=self._report_until_ended, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def get(self, name: str, lower: Lower) -> Compiled:
        """A `Compile`. It waits for a program of this compilation, and builds any other itself."""
        return self._futures[name].result() if name in self._futures else self._compile(name, lower)

    def raise_any_failure(self) -> None:
        """It does not wait."""
        for future in self._futures.values():
            if future.done():
                future.result()

    def wait(self) -> dict[str, Compiled]:
        for future in as_completed(self._futures.values()):
            future.result()
        return {name: future.result() for name, future in self._futures.items()}

    def _build(self, name: str) -> Compiled:
        with self._lock:
            self._start_times[name] = time.monotonic()
        program = self._compile(name, self._programs[name])
        with self._lock:
            self.seconds[name] = time.monotonic() - self._start_times[name]
            if not self._cache or name in self._cache.compiled:
                logger.info("%s. Compiled %s in %.0f s.", self._progress(), name, self.seconds[name])
        return program

    def _report_until_ended(self) -> None:
        while not self._has_ended.wait(REPORT_SECONDS):
            with self._lock:
                starts = {name: start for name, start in self._start_times.items() if not self._futures[name].done()}
                if under_way := [f"{name} ({time.monotonic() - start:.0f} s)" for name, start in starts.items()]:
                    logger.info("%s. Still at work on %s.", self._progress(), ", ".join(under_way))

    def _progress(self) -> str:
        return f"{len(self.seconds)} of {len(self._programs)} programs are ready"
