"""Carries our own figures from the scheduler to an API server, in the statistics that vLLM sends after each step.

`SchedulerStats` has no field for a plugin, and vLLM's loggers fail on a connector's figures if there is no connector.
There are no CUDA graphs, so their field is free, and only a flag that we refuse makes vLLM read it. The logger joins
vLLM's here, since one that had an entry point would switch the statistics on despite --disable-log-stats, and on other
platforms too.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.v1.metrics.loggers import AggregateStatLoggerBase, StatLoggerManager
from vllm.v1.metrics.stats import SchedulerStats

from vllm_ironwood.plugin.internals.checks import require, require_source

require(SchedulerStats, "cudagraph_stats", "running_lora_adapters", "waiting_lora_adapters")
require(CUDAGraphStat, "runtime_mode")
require(StatLoggerManager, "stat_loggers")
require_source("v1/engine/async_llm.py", "self.logger_manager: StatLoggerManager | None = None")

type Figures = dict[str, Any]

ADAPTERS = "adapters"  # with LoRA, a figure: by the adapter's name, the running requests, and then the waiting ones


def attach_figures(stats: SchedulerStats, figures: Figures) -> None:
    stats.cudagraph_stats = CUDAGraphStat(0, 0, 0, runtime_mode=msgspec.json.encode(figures).decode())


def take_figures(stats: SchedulerStats) -> Figures:
    """This also puts the adapters right: an API server has counted only its own requests."""
    carrier = stats.cudagraph_stats
    stats.cudagraph_stats = None
    figures = msgspec.json.decode(carrier.runtime_mode) if carrier else {}
    if ADAPTERS in figures:
        stats.running_lora_adapters, stats.waiting_lora_adapters = figures.pop(ADAPTERS)
    return figures


def keeps_stats(engine_client: Any) -> bool:
    return engine_client.logger_manager is not None


def receive_figures(engine_client: Any, observe: Callable[[Figures], None]) -> None:
    """Ours comes first and takes the figures out, so that no other logger sees them."""
    engine_client.logger_manager.stat_loggers.insert(0, _Receiver(observe))


class _Receiver(AggregateStatLoggerBase):
    def __init__(self, observe: Callable[[Figures], None]) -> None:
        self._observe = observe

    def record(self, scheduler_stats: SchedulerStats | None, *_: Any, **__: Any) -> None:
        if scheduler_stats and (figures := take_figures(scheduler_stats)):
            self._observe(figures)

    def log_engine_initialized(self) -> None:
        pass
