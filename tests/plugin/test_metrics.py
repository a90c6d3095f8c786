"""The schedulers' figures, as Prometheus shows them. Blocks have 128 tokens here."""

import functools

import pytest
from prometheus_client import CollectorRegistry
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from tests.plugin.loop import RANKS, build, configure, make_request, sample_ones
from vllm_ironwood.plugin.internals.pins import PIN_PREFIX
from vllm_ironwood.plugin.internals.stat_loggers import take_figures
from vllm_ironwood.plugin.scheduling.meter import Meter
from vllm_ironwood.plugin.scheduling.scheduler import DataParallelScheduler
from vllm_ironwood.plugin.scheduling.steps import RankOutputs
from vllm_ironwood.plugin.server.metrics import RANK_GAUGES, Metrics

PAGES = 8
SLOTS = 4


@functools.cache
def configured():
    return configure(2, pages=PAGES + 1, tokens=1024, flags="--block-size 128", state_slots=SLOTS + 1)


class Engine:
    def __init__(self):
        self.config, self.deployment, cache = configured()
        self.scheduler = build(DataParallelScheduler, self.config, cache)
        self.seconds = 0
        self.scheduler.meter = Meter(self.scheduler.ranks, lambda: self.seconds * 10**9)
        self.registry = CollectorRegistry()
        sizes = {"ranks": RANKS, "buckets": self.deployment.token_buckets, "pages": PAGES, "state_slots": SLOTS}
        self.metrics = Metrics("model", registry=self.registry, **sizes)
        self.told = set()  # the API servers that got statistics

    def add(self, name, prompt, max_tokens=1, *, rank, **options):
        pin = f"{PIN_PREFIX}{rank}"
        self.scheduler.add_request(make_request(self.config, name, prompt, max_tokens, session_id=pin, **options))

    def launch(self, at=0):
        self.seconds = at
        step = self.scheduler.schedule()
        return step, RankOutputs(req_ids=[], ranks=list(map(sample_ones, self.scheduler.ranks, step.ranks)))

    def end(self, launched, at=0):
        self.seconds = at
        outputs = self.scheduler.update_from_output(*launched)
        for client, own in outputs.items():
            if own.scheduler_stats:
                self.told.add(client)
                self.metrics.observe(take_figures(own.scheduler_stats))
        return outputs

    def drain(self):
        while self.scheduler.has_requests():
            self.end(self.launch())

    def read(self, name, **labels):
        labels = {"model_name": "model", "engine": "0"} | {label: str(value) for label, value in labels.items()}
        return self.registry.get_sample_value(f"vllm:ironwood_{name}", labels)

    def by_rank(self, name):
        return {rank: value for rank in range(RANKS) if (value := self.read(f"rank_{name}", rank=rank)) != 0}


def test_each_rank_reports_its_own_load_and_none_once_its_requests_are_aborted():
    engine = Engine()
    for number in range(3):
        engine.add(str(number), [number] * 100, 50, rank=5)
    engine.add("long", [9] * 300, 50, rank=2)
    for _ in range(30):
        engine.end(engine.launch())
    assert {name: engine.by_rank(name) for name in RANK_GAUGES} == {
        "requests_running": {2: 1, 5: 2},
        "requests_waiting": {5: 1},
        "pages_used": {2: 3, 5: 4},
        "state_slots_used": {2: 1, 5: 2},
    }
    engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    engine.drain()
    assert not any(map(engine.by_rank, RANK_GAUGES))


def test_evictions_count_what_made_room_and_not_a_reset():
    engine = Engine()
    for number in range(6):
        engine.add(str(number), [number] * 300, rank=3)
        engine.drain()
    assert engine.scheduler.reset_prefix_cache()
    engine.end(engine.launch())
    # Each prompt leaves two pages and a state, and needs one more of each while it runs.
    assert engine.by_rank("evicted_pages_total") == {3: 6 * 2 - (PAGES - 1)}
    assert engine.by_rank("evicted_states_total") == {3: 6 - (SLOTS - 1)}


def test_steps_in_flight_share_no_time_and_an_idle_engine_adds_none():
    engine = Engine()
    small = engine.deployment.bucket_for(1)
    large = engine.deployment.bucket_for(100)
    engine.add("a", [1] * 100, 2, rank=0)
    engine.add("b", [2] * 30, 2, rank=1)
    prefill = engine.launch(at=10)
    decode = engine.launch(at=11)
    decode[0].held_prompts = 3
    prefill[0].slices = {"a": [60, 40]}
    engine.end(prefill, at=15)
    engine.end(decode, at=17)
    engine.end(engine.launch(at=17), at=18)  # with no tokens
    engine.add("c", [3], rank=0)
    engine.end(engine.launch(at=100), at=104)

    names = "seconds_count", "seconds_sum", "tokens_total", "padding_tokens_total"
    assert [engine.read(f"step_{name}", bucket=large) for name in names] == [1, 5, 130, RANKS * large - 130]
    assert [engine.read(f"step_{name}", bucket=small) for name in names] == [2, 2 + 4, 3, 2 * RANKS * small - 3]
    assert (engine.read("held_seconds_total"), engine.read("held_prompt_seconds_total")) == (2, 6)
    assert engine.read("split_tokens_total") == 100


def test_the_statistics_go_to_one_api_server_whichever_has_requests():
    engine = Engine()
    for client in (2, 0, 1):
        engine.add(str(client), [1], 3, rank=client, client_index=client)
        engine.drain()
    assert engine.told == {2}


@pytest.mark.parametrize("rank", [RANKS, -1, "one", ""])
def test_a_bad_pin_that_reaches_the_engine_fails_only_its_own_request(rank):
    engine = Engine()
    engine.add("bad", [1], rank=rank)
    engine.add("good", [1], rank=RANKS - 1)
    outputs = {output.request_id: output for output in engine.end(engine.launch())[0].outputs}
    assert "from 0 to 7" in outputs["bad"].error.message
    assert outputs["good"].finish_reason == FinishReason.LENGTH
