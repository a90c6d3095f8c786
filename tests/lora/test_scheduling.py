"""Eight ranks that share two slots, with no devices. An adapter's key is its path here."""

import functools
import json
import random
from types import SimpleNamespace

import pytest
from vllm.lora.request import LoRARequest
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.request import RequestStatus

from tests.plugin.loop import Loop, build, configure, make_request, sample_ones
from vllm_ironwood.plugin.internals.stat_loggers import attach_figures, take_figures
from vllm_ironwood.plugin.scheduling.figures import TOKENS
from vllm_ironwood.plugin.scheduling.scheduler import DataParallelScheduler
from vllm_ironwood.plugin.scheduling.steps import RankOutputs, plan_of
from vllm_ironwood.runner.host.requests import RequestTable
from vllm_ironwood.specs import Adapter

SLOTS = 2
EVENTS = json.dumps({"enable_kv_cache_events": True, "publisher": "null"})


@functools.cache
def configured(flags):
    flags = f"--enable-lora --max-loras {SLOTS} --block-size 128 --kv-events-config '{EVENTS}' {flags}"
    return configure(2, pages=6, tokens=256, flags=flags)


class Server:
    """The runner's own table takes each step, and must find every request's adapter in its slot."""

    def __init__(self, flags=""):
        self.config, deployment, cache = configured(flags)
        self.scheduler = build(DataParallelScheduler, self.config, cache)
        self.scheduler._engine = SimpleNamespace(collective_rpc=lambda _, args: [(args[0].lora_path, None)])
        self.loop = Loop(self.scheduler, self._work, work_is_timed=False)
        self.table = RequestTable(deployment)
        self.in_slots = {0: None}
        self.sent = []

    def send(self, name, prompt, max_tokens, *, key=None, **options):
        adapter = LoRARequest(name, 7, key or name) if name else None
        request = make_request(self.config, str(len(self.sent)), prompt, max_tokens, lora_request=adapter, **options)
        request.arrival_time = len(self.sent)
        self.sent.append(request)
        self.scheduler.add_request(request)
        return request

    def drain(self):
        for _ in range(3000):
            self.loop.step()
            if not self.scheduler.has_requests():
                return
        raise AssertionError("Some requests never end.")

    def _work(self, schedules):
        adapters = {key: Adapter(key, {}) for key in schedules.adapters}
        self.table.update(plan_of(schedules, random.Random(0), page_tokens=128, adapters=adapters))
        self.in_slots |= {slot: adapter.key for slot, adapter in self.table.adapters.take_unsent().items()}
        for name in schedules.num_scheduled_tokens:
            wanted = self.sent[int(name)].lora_request
            assert self.in_slots[self.table.adapter_slot[self.table.req_idx_of[name]]] == (wanted and wanted.lora_path)
        return RankOutputs(req_ids=[], ranks=list(map(sample_ones, self.scheduler.ranks, schedules.ranks)))


@pytest.mark.parametrize("flags", ["", "--scheduling-policy priority -pcp 2"])
def test_with_holds_preemptions_and_aborts_every_request_runs_on_its_own_adapter_and_ends(flags):
    server = Server(flags)
    rng = random.Random(0)
    for _ in range(120):
        prompt = [rng.randrange(2)] * rng.choice([3, 130, 250, 380]) + [rng.randrange(9)]
        server.send(rng.choice([None, *"aabcd"]), prompt, rng.randint(1, 20), priority=rng.randrange(2))
        if rng.random() < 0.1:
            server.scheduler.finish_requests(rng.choice(server.sent).request_id, RequestStatus.FINISHED_ABORTED)
        server.loop.step()
    server.drain()
    assert any(request.num_preemptions for request in server.sent)
    assert all(request.is_finished() for request in server.sent)


def test_busy_adapters_do_not_keep_another_from_a_slot():
    server = Server()
    for step in range(60):
        server.send("ab"[step % 2], [step], 8, priority=-1)  # which counts only under the priority policy
        if step == 10:
            late = server.send("c", [1], 2)
        server.loop.step()
    assert late.is_finished()


def test_events_name_the_adapter_and_tell_its_versions_apart():
    server = Server()
    server.scheduler.events.flush()
    events = []
    server.scheduler.events.socket.publish = lambda batch: events.extend(batch.events)
    for name, key in (None, None), ("a", "first"), ("a", "second"), ("a", "second"):
        server.send(name, [1] * 130, 1, key=key)
        server.drain()
    assert [(event.lora_name, event.lora_id, event.extra_keys) for event in events] == [
        (None, None, [None]),
        *[("a", 7, [("a",)])] * 2,
    ]
    assert len({event.block_hashes[0] for event in events}) == 3


def test_the_statistics_count_every_api_servers_adapters_beside_our_own_figures():
    server = Server()
    for client, name in enumerate((TOKENS, "b", "b", "c", None)):
        server.send(name, [1], 9, client_index=client)
    for _ in range(4):
        server.loop.step()
    stats = SchedulerStats(running_lora_adapters={"c": 0}, waiting_lora_adapters={"c": 1})  # one server's view
    attach_figures(stats, {TOKENS: 5} | server.scheduler.meter.read_ranks())
    assert take_figures(stats)[TOKENS] == 5
    assert (stats.running_lora_adapters, stats.waiting_lora_adapters) == ({"b": 2, TOKENS: 1}, {"c": 1})
