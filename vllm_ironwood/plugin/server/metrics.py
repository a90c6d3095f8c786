"""The ranks' and the steps' figures in Prometheus. Of several API servers, the scheduler sends them all to one."""

from collections.abc import Sequence
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram

from vllm_ironwood.plugin.internals.stat_loggers import Figures
from vllm_ironwood.plugin.scheduling.figures import BUCKET, HELD_PROMPTS, NANOSECONDS, SPLIT_TOKENS, TOKENS, RankFigures
from vllm_ironwood.plugin.transfer.metrics import PREFIX

RANK_GAUGES = {
    "requests_running": "The requests that a rank is running.",
    "requests_waiting": "The requests that wait on a rank.",
    "pages_used": "The pages that requests and transfers hold. Those that are only cached are free.",
    "state_slots_used": "The state slots that requests and transfers hold. Those that are only cached are free.",
}
RANK_COUNTERS = {
    "evicted_pages": "Cached pages that were dropped to make room.",
    "evicted_states": "Cached recurrent states that were dropped to make room.",
}
STEP_SECONDS = (0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5, 10)


class Metrics:
    def __init__(
        self,
        model_name: str,
        *,
        ranks: int,
        buckets: Sequence[int],
        pages: int,
        state_slots: int,
        registry: CollectorRegistry = REGISTRY,
    ) -> None:
        """`pages` and `state_slots` are those that one rank can use."""
        engine = {"model_name": model_name, "engine": "0"}

        def define(kind: Any, name: str, meaning: str, label: str, values: Sequence[int], **options: Any) -> Any:
            metric = kind(PREFIX + name, meaning, [*engine, label], registry=registry, **options)
            return {value: metric.labels(*engine.values(), value) for value in values}

        def define_one(kind: Any, name: str, meaning: str, **options: Any) -> Any:
            return kind(PREFIX + name, meaning, [*engine], registry=registry, **options).labels(**engine)

        latest = {"multiprocess_mode": "mostrecent"}
        self._ranks = ranks
        self._gauges: dict[str, Gauge] = {}
        self._counters: dict[str, Counter] = {}
        for name, meaning in RANK_GAUGES.items():
            for rank, gauge in define(Gauge, f"rank_{name}", meaning, "rank", range(ranks), **latest).items():
                gauge.set(0)  # with several API servers, a gauge that was never set is not exported
                self._gauges[RankFigures.key(name, rank)] = gauge
        for name, meaning in RANK_COUNTERS.items():
            for rank, counter in define(Counter, f"rank_{name}", meaning, "rank", range(ranks)).items():
                self._counters[RankFigures.key(name, rank)] = counter
        self._counted = dict.fromkeys(self._counters, 0)
        define_one(Gauge, "pages_per_rank", "The pages that each rank can use.", **latest).set(pages)
        define_one(Gauge, "state_slots_per_rank", "The state slots that each rank can use.", **latest).set(state_slots)

        by_bucket = "bucket", buckets
        self._seconds = define(Histogram, "step_seconds", "The wall time of a step.", *by_bucket, buckets=STEP_SECONDS)
        self._tokens = define(Counter, "step_tokens", "The tokens that were scheduled, on all ranks.", *by_bucket)
        self._padding = define(Counter, "step_padding_tokens", "The tokens that filled up the buckets.", *by_bucket)
        self._split = define_one(Counter, "split_tokens", "The tokens of chunks that were split over ranks.")
        self._held = define_one(Counter, "held_seconds", "The time of the steps in which any prompt was held back.")
        self._prompts_held = define_one(Counter, "held_prompt_seconds", "That time, added up over the held prompts.")

    def observe(self, figures: Figures) -> None:
        for key, gauge in self._gauges.items():
            gauge.set(figures[key])
        for key, counter in self._counters.items():
            if added := figures[key] - self._counted[key]:
                counter.inc(added)
                self._counted[key] += added
        seconds = figures[NANOSECONDS] / 1e9
        if tokens := figures[TOKENS]:
            bucket = figures[BUCKET]
            self._seconds[bucket].observe(seconds)
            self._tokens[bucket].inc(tokens)
            self._padding[bucket].inc(self._ranks * bucket - tokens)
        if split_tokens := figures[SPLIT_TOKENS]:
            self._split.inc(split_tokens)
        if prompts := figures[HELD_PROMPTS]:
            self._held.inc(seconds)
            self._prompts_held.inc(prompts * seconds)
