"""JAX traces behind vLLM's profiler routes."""

import os

import jax
from vllm.config import ProfilerConfig
from vllm.profiler.wrapper import WorkerProfiler


class JaxProfiler(WorkerProfiler):
    """vLLM offers its routes only for the profilers that it knows, so users name `torch` and get a JAX trace."""

    def __init__(self, config: ProfilerConfig) -> None:
        super().__init__(config)
        self._root = self._folder = config.torch_profiler_dir  # may be a URI, which a Path would spoil

    def set_output_name(self, worker_name: str) -> None:
        self._folder = os.path.join(self._root, worker_name)

    def _start(self) -> None:
        jax.profiler.start_trace(self._folder)

    def _stop(self) -> None:
        jax.profiler.stop_trace()
