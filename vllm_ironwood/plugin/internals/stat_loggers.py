"""Carries our own figures from the scheduler to an API server, in the statistics that vLLM sends after each step.

`SchedulerStats` has no field for a plugin, and vLLM's loggers fail on a connector's figures if there is no connector.
LoRA is refused, so its field is free. The logger joins vLLM's here, since one that had an entry point would switch the
statistics on despite --disable-log-stats, and on other platforms too.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.metrics.loggers import AggregateStatLoggerBase, StatLoggerManager
from vllm.v1.metrics.stats import SchedulerStats

from vllm_ironwood.plugin.internals.checks import require, require_source

require(SchedulerStats, "running_lora_adapters")
require(StatLoggerManager, "stat_loggers")
require_source("v1/engine/async_llm.py", "self.logger_manager: StatLoggerManager | None = None")

type Figures = dict[str, int]


def attach_figures(stats: SchedulerStats, figures: Figures) -> None:
    stats.running_lora_adapters = figures


def keeps_stats(engine_client: Any) -> bool:
    return engine_client.logger_manager is not None


def receive_figures(engine_client: Any, observe: Callable[[Figures], None]) -> None:
    """Ours comes first and takes the figures out, so that no other logger sees them as adapters."""
    engine_client.logger_manager.stat_loggers.insert(0, _Receiver(observe))


class _Receiver(AggregateStatLoggerBase):
    def __init__(self, observe: Callable[[Figures], None]) -> None:
        self._observe = observe

    def record(self, scheduler_stats: SchedulerStats | None, *_: Any, **__: Any) -> None:
        if scheduler_stats and scheduler_stats.running_lora_adapters:
            self._observe(scheduler_stats.running_lora_adapters)
            scheduler_stats.running_lora_adapters = {}

    def log_engine_initialized(self) -> None:
        pass
