"""Times the host's part of a decode step, with the device work left out, beside vLLM's stock scheduler.

    VLLM_PLUGINS=ironwood python -m benchmarks.host [REQUESTS ...]

Ours is the scheduler of 8 ranks, the plan, the packed batch and the outputs. The stock side is one `AsyncScheduler`
with one pool, and is charged only for `schedule` and `update_from_output`. Both keep two steps in flight.
"""

import gc
import itertools
import random
import statistics
import sys
from typing import Any

import numpy as np
from tabulate import tabulate
from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from tests.plugin.loop import RANKS, Loop, build, configure, make_request, sample_ones, with_stock_states
from vllm_ironwood.plugin.scheduling.scheduler import DataParallelScheduler
from vllm_ironwood.plugin.scheduling.steps import PendingOutputs, plan_of
from vllm_ironwood.runner.host.packing import pack
from vllm_ironwood.runner.host.requests import RequestTable
from vllm_ironwood.runner.host.results import PendingResult
from vllm_ironwood.runner.plan import NOT_SAMPLED

REQUEST_COUNTS = (512, 1280, 5120)
PROMPT_TOKENS = range(768, 1024)  # so that requests enter new pages in different steps
PREFILL_STEPS = 100
TIMED_STEPS = 64


def ours(requests: int, flags: str) -> tuple[VllmConfig, Loop]:
    max_num_seqs = requests // RANKS
    config, deployment, cache = configure(max_num_seqs, pages=8 * max_num_seqs, tokens=16 * max_num_seqs, flags=flags)
    table = RequestTable(deployment)
    seeds = random.Random(0)

    def work(schedules: Any) -> Any:
        plan = plan_of(schedules, seeds, page_tokens=deployment.paged.page_tokens, adapters={})
        table.update(plan)
        step = pack(table, plan)
        table.advance(step.req_indices, step.tokens)
        tokens = np.where(step.batch.samples, 1, NOT_SAMPLED)
        return PendingOutputs(
            schedules, PendingResult(step, np.zeros_like(tokens), [tokens], [], {}, None)
        ).get_output()

    return config, Loop(build(DataParallelScheduler, config, cache), work, work_is_timed=True)


def stock(requests: int, flags: str) -> tuple[VllmConfig, Loop]:
    config, _, cache = configure(requests, pages=12 * requests, tokens=16 * requests, flags=flags)
    scheduler = build(AsyncScheduler, config, with_stock_states(config, cache))
    return config, Loop(scheduler, lambda schedule: sample_ones(scheduler, schedule), work_is_timed=False)


def decode_milliseconds(requests: int, flags: str) -> list[float]:
    """The median step of each side. They take turns, so that both meet the same machine."""
    loops = []
    for config, loop in (stock(requests, flags), ours(requests, flags)):
        loops.append(loop)
        lengths = random.Random(0)
        for number in range(requests):
            loop.scheduler.add_request(
                make_request(config, str(number), [number] * lengths.choice(PROMPT_TOKENS), 1024)
            )
        for _ in range(PREFILL_STEPS):
            loop.step()
    gc.freeze()  # as the engine does
    steps = [[loop.step() for loop in loops] for _ in range(TIMED_STEPS)]
    assert {tokens for pair in steps for tokens, _ in pair} == {requests}
    return [1e3 * statistics.median(seconds for _, seconds in side) for side in zip(*steps, strict=True)]


def main() -> None:
    rows = []
    for caching, requests in itertools.product(("on", "off"), map(int, sys.argv[1:] or REQUEST_COUNTS)):
        stock_ms, ours_ms = decode_milliseconds(requests, "--no-enable-prefix-caching" * (caching == "off"))
        rows.append((caching, requests, stock_ms, ours_ms, ours_ms / stock_ms, 1e3 * ours_ms / requests))
    print(
        tabulate(
            rows, ("caching", "requests", "stock, ms", "ours, ms", "ratio", "ours per request, us"), floatfmt=".2f"
        )
    )


if __name__ == "__main__":
    main()
