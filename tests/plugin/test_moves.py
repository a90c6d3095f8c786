"""Offload and hand-over together, on starved pools, with copies that take any time and a network that loses some.

Two ranks play both servers. Only the devices, the mover and the network are stand-ins.
"""

import json
import random
from collections import Counter
from concurrent.futures import Future

import numpy as np
import pytest
from vllm.v1.request import RequestStatus

from tests.plugin.loop import Loop, build, configure, make_request
from tests.plugin.stand_ins import PAGE, Devices, holds_nothing, next_prompt
from vllm_ironwood.plugin.scheduling.scheduler import DataParallelScheduler
from vllm_ironwood.plugin.scheduling.steps import RankOutputs, RankSchedules
from vllm_ironwood.plugin.transfer.offload.host_index import Stored, prefix_of
from vllm_ironwood.plugin.transfer.orders import Lost
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings
from vllm_ironwood.plugin.transfer.worker_connector import WorkerConnector
from vllm_ironwood.runner.host.blocks import block_bytes, kinds_of
from vllm_ironwood.specs.chip import GIB

HOST_GIB = 3


class Worker:
    """It is also the connector's mover, offers and collector."""

    def __init__(self, deployment, settings, rng):
        self.rng = rng
        self.ranks = [Devices(deployment, rng) for _ in range(deployment.ranks)]
        self.delayed = []
        self.offers = []
        self.counts = Counter()
        self.connector = WorkerConnector(self, settings)
        self.connector.offers = self.connector.collector = self

    def step(self, schedules):
        due = self.delayed
        self.delayed = []
        for action in due:
            (action if self.rng.random() < 0.3 else lambda action=action: self.delayed.append(action))()
        self.connector.start([schedule.kv_connector_metadata for schedule in schedules.ranks])
        reports = self.connector.report(len(self.ranks))
        outputs = []
        self.counts.update(reports[0].kv_connector_stats.data)
        for devices, schedule in zip(self.ranks, schedules.ranks, strict=True):
            orders = schedules.state_orders.items()
            own = {name: order for name, order in orders if name in schedule.num_scheduled_tokens}
            outputs.append(devices.run(RankSchedules.of([(schedule, own)])))
        return RankOutputs(req_ids=[], ranks=outputs).with_reports(reports)

    def later(self, action):
        done = Future()
        self.delayed.append(lambda: done.set_result(action()))
        return done

    def read(self, ids):
        devices = self.ranks[ids.rank]
        texts = lambda: [*(devices.pages[page] for page in ids.pages), devices.slots[ids.state_slot]]  # noqa: E731
        return self.later(lambda: [{"text": np.array(text)} for text in texts()])

    def write(self, ids, blocks):
        def write():
            *pages, self.ranks[ids.rank].slots[ids.state_slot] = (block["text"].tolist() for block in blocks)
            self.ranks[ids.rank].pages.update(zip(ids.pages, pages, strict=True))
            return blocks

        return self.later(write)

    def offer(self, offer):
        self.offers.append((offer, outcome := Future()))
        return outcome

    def take(self, ticket):
        found = [index for index, (offer, _) in enumerate(self.offers) if offer.ticket == ticket]
        return self.offers.pop(found[0]) if found else (None, Future())

    def expire(self):
        if self.offers and self.rng.random() < 0.004:
            self.offers.pop(0)[1].set_exception(Lost("expired", ""))

    def notify(self, notice):
        if notice.action == "decline":
            self.take(notice.tickets[0])[1].set_exception(Lost("declined", ""))

    def collect(self, job):
        offer, sent = self.take(job.source.ticket)
        received = Future()

        def deliver(read):
            sent.set_result(read.result())
            self.write(job.block_ids, read.result()).add_done_callback(
                lambda write: received.set_result(write.result())
            )

        if offer and self.rng.random() < 0.8:
            self.read(offer.block_ids._replace(pages=offer.block_ids.pages[job.first_page :])).add_done_callback(
                deliver
            )
        else:
            sent.set_exception(Lost("not_sent", ""))
            self.later(lambda: received.set_exception(Lost("not_received", "It was lost.")))
        return received


@pytest.mark.parametrize(
    ("policy", "slots", "flags"),
    [
        ("fail", 12, f"--kv-offloading-size {HOST_GIB}"),
        (
            "recompute",
            6,
            f"--kv-offloading-size {HOST_GIB} --spec-method mtp --spec-tokens 3 --scheduling-policy priority",
        ),
        ("recompute", 5, "--no-enable-prefix-caching"),
    ],
)
def test_every_load_brings_its_own_tokens_every_request_ends_and_no_block_leaks(policy, slots, flags):
    transfer = {"kv_connector": "IronwoodConnector", "kv_role": "kv_both", "kv_load_failure_policy": policy}
    flags += f" -dp 2 --block-size {PAGE} --kv-transfer-config '{json.dumps(transfer)}'"
    config, deployment, cache = configure(4, pages=12, tokens=200, flags=flags, state_slots=slots)
    scheduler = build(DataParallelScheduler, config, cache)
    rng = random.Random(slots)
    worker = Worker(deployment, ConnectorSettings.of(config), rng)
    requests = []
    announced = set()
    sizes = list(map(block_bytes, kinds_of(deployment)))
    errors = []

    def add(prompt, max_tokens, params):
        requests.append(make_request(config, str(len(requests)), prompt, max_tokens, priority=rng.randrange(3)))
        requests[-1].kv_transfer_params = params
        scheduler.add_request(requests[-1])

    def proxy(schedules, output, update=scheduler.update_from_output):
        for told in (told for outputs in update(schedules, output).values() for told in outputs.outputs):
            errors.extend([told.error.message] if told.error else [])
            if told.kv_transfer_params:
                add(requests[int(told.request_id)].prompt_token_ids, rng.randint(1, 150), told.kv_transfer_params)

    def follow(change):
        if isinstance(change, Stored):
            announced.update(prefix_of(change.request, change.pages.stop)[change.pages.start :])
        else:
            announced.remove(change)

    scheduler.update_from_output = proxy
    if scheduler.host_index:
        scheduler.host_index.listeners.append(follow)
    loop = Loop(scheduler, worker.step, work_is_timed=False)
    for step in range(6000):
        if step < 2500 and scheduler.get_num_unfinished_requests() < 10 and rng.random() < 0.15:
            prompt = next_prompt(rng, requests[: rng.choice([None, -12])])
            prompt = prompt[
                : rng.choice([None, None, None, len(prompt) // PAGE * PAGE + 1, len(prompt) // PAGE * PAGE or 1])
            ]
            add(prompt, *rng.choice([(1, {"do_remote_decode": True}), (rng.randint(1, 150), None)]))
        if rng.random() < 0.02 and requests:
            scheduler.finish_requests(rng.choice(requests[-6:]).request_id, RequestStatus.FINISHED_ABORTED)
        loop.step()
        assert sum(sizes[key.is_state] for key in worker.connector.host_blocks) <= HOST_GIB * GIB
        if step > 2500 and not scheduler.has_requests():
            break
    assert all(request.is_finished() for request in requests)
    assert not scheduler.has_requests()
    assert all(map(holds_nothing, scheduler.ranks))
    assert announced == worker.connector.host_blocks.keys()
    assert worker.counts["cache_moves/received"] > 20
    assert worker.counts["cache_moves/restored"] > 10 or not scheduler.host_index
    assert worker.counts["cache_losses/not_received"] > 5
    assert bool(errors) == (policy == "fail")
    assert all(error.startswith("It was lost.") for error in errors)
    assert any(request.num_preemptions for request in requests)


class StalledLoads:
    """One rank with 20 state slots, whose prefill server never sends anything."""

    def __init__(self):
        transfer = json.dumps({"kv_connector": "IronwoodConnector", "kv_role": "kv_both"})
        flags = f"-dp 1 --block-size {PAGE} --kv-transfer-config '{transfer}'"
        self.config, deployment, cache = configure(4, pages=99, tokens=200, flags=flags, state_slots=20)
        self.scheduler = build(DataParallelScheduler, self.config, cache)
        self.worker = Worker(deployment, ConnectorSettings.of(self.config), random.Random(0))
        self.worker.collect = lambda job: Future()
        self.loop = Loop(self.scheduler, self.worker.step, work_is_timed=False)

    def stall(self, name, prompt):
        request = make_request(self.config, name, prompt, 5)
        source = {"remote_host": "127.0.0.1", "remote_port": 1, "remote_request_id": "0" * 32}
        request.kv_transfer_params = {"do_remote_prefill": True, **source}
        self.scheduler.add_request(request)
        self.loop.step()
        assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS

    def answer(self, prompts, max_tokens=5):
        """Return the texts, and how many of the requests had a hit."""
        seen = self.worker.ranks[0].seen
        before = seen["hits"]
        requests = [make_request(self.config, str(hash(tuple(prompt))), prompt, max_tokens) for prompt in prompts]
        for request in requests:
            self.scheduler.add_request(request)
        for _ in range(max_tokens + 30):
            self.loop.step()
        assert all(request.is_finished() for request in requests)
        return [list(request.all_token_ids) for request in requests], seen["hits"] - before


def test_requests_that_wait_for_loads_do_not_keep_an_answers_state_from_being_cached():
    server = StalledLoads()
    for number in range(4):
        server.stall(str(number), [number] * 50)
    texts, _ = server.answer([[5] * 100], max_tokens=200)
    assert server.answer([texts[0] + [7]])[1] == 1


def test_a_request_aborted_during_its_load_leaves_its_prefix_to_another_leader():
    server = StalledLoads()
    server.stall("aborted", [3] * 600)
    server.scheduler.finish_requests("aborted", RequestStatus.FINISHED_ABORTED)
    assert server.answer([[3] * 520 + [number] * 30 for number in (4, 5, 6)])[1] == 2
