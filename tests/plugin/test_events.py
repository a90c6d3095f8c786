"""What a router learns from the events, against what the ranks and host memory can really resume from."""

import functools
import json
import random
from collections import Counter

import msgspec
import pytest
import zmq
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import RequestStatus

from tests.plugin.indexer import Indexer
from tests.plugin.loop import Loop, build, configure, make_request, sample_ones
from vllm_ironwood.plugin.internals.cache_config import PAGES
from vllm_ironwood.plugin.scheduling.scheduler import DataParallelScheduler
from vllm_ironwood.plugin.scheduling.steps import RankOutputs
from vllm_ironwood.plugin.transfer.orders import Report, Restore

PAGE = 128
ROUND_ROBIN = """--additional-config '{"placement": "round_robin"}'"""


class Server:
    """Eight ranks with tiny pools, and no devices."""

    def __init__(self, flags="", **events):
        events = json.dumps({"enable_kv_cache_events": True} | (events or {"publisher": "null"}))
        flags = f"--block-size {PAGE} --kv-events-config '{events}' {ROUND_ROBIN} {flags}"
        self.config, _, cache = configure(2, pages=12, tokens=300, flags=flags)
        self.scheduler = build(DataParallelScheduler, self.config, cache)
        self.index = Indexer(PAGE)
        self.loop = Loop(self.scheduler, self._work, work_is_timed=False)
        self.sent = []

    def listen(self):
        self.scheduler.events.socket.publish = lambda batch: self.index.read(msgspec.msgpack.encode(batch))
        return self

    def send(self, prompt, salt=None):
        self.sent.append(make_request(self.config, str(len(self.sent)), prompt, 2, cache_salt=salt))
        self.scheduler.add_request(self.sent[-1])

    def drain(self):
        while self.scheduler.has_requests() or any(
            schedule.num_scheduled_tokens for schedule, _ in self.loop.in_flight
        ):
            self.loop.step()

    def resumable(self, request):
        """Each holder, and number of blocks, from which the request could go on."""
        hashes = request.block_hashes[: request.num_prompt_tokens // PAGE]
        found = set()
        for holder, rank in enumerate(self.scheduler.ranks):
            for blocks, block_hash in enumerate(hashes, start=1):
                if not rank.kv_cache_manager.block_pool.get_cached_block(block_hash, [PAGES]):
                    break
                if rank.states.pool.find(block_hash):
                    found.add((holder, blocks))
        if host := self.scheduler.host_index:
            found |= {
                ("host", blocks) for blocks in range(1, len(hashes) + 1) if host.look_up(hashes[:blocks])[0] == blocks
            }
        return found

    def _work(self, schedules):
        outputs = [sample_ones(*pair) for pair in zip(self.scheduler.ranks, schedules.ranks, strict=True)]
        for output, schedule in zip(outputs, schedules.ranks, strict=True):
            if orders := schedule.kv_connector_metadata:
                output.kv_connector_output = KVConnectorOutput(
                    finished_recving={job.name for job in orders.jobs if isinstance(job, Restore)},
                    kv_connector_worker_meta=Report([job.name for job in orders.jobs]),
                )
        return RankOutputs(req_ids=[], ranks=outputs)


@pytest.mark.parametrize("flags", ["", "--spec-method mtp --spec-tokens 1 --kv-offloading-size 2"])
def test_the_index_has_a_block_just_while_some_holder_can_resume_from_a_prefix_with_it(flags):
    server = Server(flags).listen()
    rng = random.Random(0)
    seen = Counter()
    held = set()
    revived = set()
    ever = set()
    keys_of = functools.cache(
        lambda request: server.index.keys_of(request.prompt_token_ids[:], salt=request.cache_salt)
    )
    for step in range(200):
        if step % 2 == 0:  # prompts share their first blocks, and part at a block's end or inside it
            blocks = [[rng.randint(2, 3)] * rng.choice([PAGE, PAGE, 100]) for _ in range(rng.randint(2, 6))]
            server.send([token for block in blocks for token in block] + [9], rng.choice([None, None, None, "salt"]))
        if step % 37 == 0:
            server.scheduler.finish_requests(server.sent[-1].request_id, RequestStatus.FINISHED_ABORTED)
        server.loop.step()
        server.scheduler.events.flush()
        before = held
        held = set()
        for request in server.sent:
            held |= {(holder, *keys_of(request)[:blocks]) for holder, blocks in server.resumable(request)}
        # A state that outlived its pages is announced again when a request next starts from it, if they come back.
        revived = (revived & held) | ((held - before) & ever)
        ever = ever | held
        for tier, announced in server.index.keys.items():
            in_tier = {prefix for prefix in held if (prefix[0] == "host") == (tier == "CPU")}
            assert announced <= {key for _, *keys in in_tier for key in keys}
            assert announced >= {key for _, *keys in in_tier - revived for key in keys}
        for holder, *keys in before - held:
            seen["host" if holder == "host" else "hidden" if keys[-1] not in server.index.keys["GPU"] else "kept"] += 1
    assert min(seen["hidden"], seen["kept"]) > 10 and (seen["host"] > 10 or not flags)


def test_pages_past_the_last_state_are_not_announced_and_a_reset_withdraws_the_rest():
    server = Server().listen()
    server.send(prompt := list(range(3 * PAGE)))
    server.drain()
    assert server.scheduler.ranks[0].kv_cache_manager.block_pool.get_cached_block(
        server.sent[0].block_hashes[2], [PAGES]
    )
    assert server.index.match(prompt) == 2 * PAGE
    assert server.index.match(prompt, salt="another tenant") == 0
    assert server.scheduler.reset_prefix_cache()
    assert server.index.match(prompt) == 0


def test_one_socket_serves_all_ranks_and_a_late_router_can_replay_it(tmp_path):
    live, replay = (f"ipc://{tmp_path}/{name}" for name in "lr")
    server = Server(endpoint=live, replay_endpoint=replay, topic="kv@pod@model")
    prompts = [[token] * (PAGE + 1) for token in range(8)]
    try:
        for prompt in prompts:
            server.send(prompt)
        server.drain()
        assert server.scheduler.get_kv_event_publisher_config().endpoint == live
        server.scheduler.events.socket._event_queue.join()
        with zmq.Context() as context, context.socket(zmq.DEALER) as router:
            router.rcvtimeo = 60_000
            router.connect(replay)
            router.send_multipart([b"", bytes(8)])
            while (frames := router.recv_multipart())[-1]:
                assert frames[1] == b"kv@pod@model"
                server.index.read(frames[-1])
    finally:
        server.scheduler.shutdown()
    assert [server.index.match(prompt) for prompt in prompts] == [PAGE] * 8
    assert server.config.cache_config.num_gpu_blocks == 8 * 12


def test_events_without_prefix_caching_are_refused():
    with pytest.raises(ValueError, match="remove --kv-events-config or"):
        Server("--no-enable-prefix-caching")
