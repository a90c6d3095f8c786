"""A prompt is read on one rank and answered on the other, by way of the side channel and JAX's transfer server."""

import json
import math
import signal
import socket
import subprocess
import sys
from collections import namedtuple
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from vllm.exceptions import VLLMValidationError
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import Request

from tests.engines import assert_right, compilations, greedy, tokens
from tests.proxy import FOR_PREFILL
from vllm_ironwood.plugin.scheduling.placement import place
from vllm_ironwood.plugin.transfer.handover import side_channel

SOURCE = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": 1, "remote_request_id": "0" * 32}
HIT_COUNTERS = {
    "queries": ("prefix_cache_queries", {}),
    "local": ("prefix_cache_hits", {}),
    "external_queries": ("external_prefix_cache_queries", {}),
    "external": ("external_prefix_cache_hits", {}),
    "p2p": ("prompt_tokens_cached_by_source", {"source": "p2p"}),
    "transferred": ("prompt_tokens_by_source", {"source": "external_kv_transfer"}),
    "cached": ("prompt_tokens_cached", {}),
}
Hits = namedtuple("Hits", HIT_COUNTERS, defaults=[0] * len(HIT_COUNTERS))


def with_params(params, max_tokens, **changes):
    return greedy(max_tokens, extra_args={"kv_transfer_params": dict(params)}, **changes)


def prefill(engine, prompt, **changes):
    """The engine is left with the prompt on offer."""
    name = engine.add(prompt, with_params(FOR_PREFILL, 1, **changes))
    while name not in engine.finished:
        engine.step()
    return engine.finished.pop(name)


def decode(engine, prompt, params, max_tokens=6, **changes):
    (output,) = engine.generate((prompt, with_params(params, max_tokens, **changes)))
    return output


def losses(engine):
    causes = ("declined", "expired", "not_sent", "not_received")
    return np.array([engine.metric("ironwood_cache_losses", cause=cause) for cause in causes])


def hits(engine):
    return np.array([engine.metric(name, **labels) for name, labels in HIT_COUNTERS.values()])


@pytest.fixture
def errors(linked, monkeypatch):
    """The messages that a server would answer with. The offline engine drops them."""
    return record_errors(linked, monkeypatch)


def record_errors(engine, monkeypatch):
    messages = []
    fail = engine.core.scheduler._fail
    monkeypatch.setattr(
        engine.core.scheduler, "_fail", lambda name, error: (messages.append(error.message), fail(name, error))
    )
    return messages


def change_settings(monkeypatch, part, **changes):
    monkeypatch.setattr(part, "settings", replace(part.settings, **changes))


def expect_cache_dtype(engine, monkeypatch, dtype):
    collector = engine.worker.connector.collector
    monkeypatch.setattr(collector, "facts", collector.facts | {"--kv-cache-dtype": dtype})


def set_policy(engine, monkeypatch, *, recomputes):
    scheduler = engine.core.scheduler
    monkeypatch.setattr(scheduler, "_transfers", replace(scheduler._transfers, recomputes=recomputes))
    for rank in engine.ranks:
        monkeypatch.setattr(rank, "recompute_kv_load_failures", recomputes)


@pytest.mark.parametrize("length", [1, 2, 4, 128, 129, 130, 300, 505])
def test_only_the_last_token_is_computed_again(linked, checkpoint, rng, length):
    def counts():
        names = [f"ironwood_cache_{name}" for name in ("moves", "moved_pages")]
        moved = [linked.metric(name, route=route) for route in ("sent", "received") for name in names]
        return np.array([*moved, linked.metric("prompt_tokens_by_source", source="local_compute")])

    before = counts()
    prompt = tokens(rng, length)
    with compilations() as compiles:
        first = prefill(linked, prompt)
        second = decode(linked, prompt, first.kv_transfer_params)
    assert not compiles
    assert_right(checkpoint, [first, second])
    assert (counts() - before).tolist() == [length > 1, -(-(length - 1) // 128)] * 2 + [length + 1]


def test_the_draft_heads_pages_arrive_too(linked, rng):
    def draft_pages(rank):
        (request,) = rank.requests
        (page,), _ = rank.kv_cache_manager.get_block_ids(request)
        return np.asarray(linked.runner.caches.pages.pages)[2 * linked.ranks.index(rank) + 1, page, :, :, :50]

    prompt = tokens(rng, 50)
    seen = []
    for is_handed_over in (False, True):
        linked.fill_caches_with_nan()
        linked.add(prompt, with_params(prefill(linked, prompt).kv_transfer_params if is_handed_over else {}, 20))
        while not any(request.num_output_tokens for rank in linked.ranks for request in rank.running):
            linked.step()
        seen += [draft_pages(rank) for rank in linked.ranks if rank.running]
        linked.drain()
    np.testing.assert_allclose(*seen, atol=1e-4, equal_nan=False)


def test_a_next_turn_sends_only_the_pages_that_the_decode_server_lacks(linked, checkpoint, rng):
    prompt = tokens(rng, 270)
    pages = []
    for turn in (prompt, prompt + tokens(rng, 30)):
        before = linked.metric("ironwood_cache_moved_pages", route="received")
        output = decode(linked, turn, prefill(linked, turn).kv_transfer_params)
        assert_right(checkpoint, [output])
        pages.append(linked.metric("ironwood_cache_moved_pages", route="received") - before)
    assert (pages, output.num_cached_tokens) == ([3, 1], 256)


def test_each_of_several_choices_collects_a_copy(linked, rng):
    prompt = tokens(rng, 20)
    before = losses(linked)
    several = {"n": 3, "temperature": 1}
    output = decode(linked, prompt, prefill(linked, prompt, **several).kv_transfer_params, **several)
    assert [len(choice.token_ids) for choice in output.outputs] == [6] * 3
    assert (losses(linked) == before).all()


def test_a_request_for_prompt_logprobs_computes_its_prompt_and_frees_the_offer(linked, checkpoint, rng):
    prompt = tokens(rng, 20)
    before = losses(linked)
    assert_right(checkpoint, [decode(linked, prompt, prefill(linked, prompt).kv_transfer_params, prompt_logprobs=0)])
    assert (losses(linked) - before).tolist() == [1, 0, 0, 0]


def test_the_marker_of_a_failed_request_leaves_anothers_offer_of_the_same_prompt(linked, rng):
    before = losses(linked)
    prompt = tokens(rng, 20)
    params = with_params(prefill(linked, prompt).kv_transfer_params, 1)
    linked.core.add_request(Request("refused", [0], params, None, abort_immediately=True))
    assert linked.generate((prompt, params))[0].outputs[0].finish_reason == "length"
    assert (losses(linked) - before).tolist() == [0, 0, 0, 0]


def test_a_new_prompt_avoids_the_rank_whose_pages_an_offer_holds(linked, rng):
    prompt = tokens(rng, 200)
    offered = prefill(linked, prompt).kv_transfer_params
    chosen = place(Request("new", [0], greedy(1), None), linked.ranks, spreads_prompts=True)
    usage = [rank.get_kv_cache_usage() for rank in (chosen, *linked.ranks)]
    decode(linked, prompt, offered)
    assert usage[0] == 0
    assert max(usage) > 0


def test_a_request_that_has_to_wait_renews_its_lease(linked, monkeypatch, rng):
    prompt = tokens(rng, 20)
    scheduler = linked.core.scheduler
    linked.add(prompt, with_params(prefill(linked, prompt).kv_transfer_params, 2))
    (lease,) = linked.worker.connector.offers._leases
    first_end = lease.ends
    lease.last_end = first_end + 1e-3
    for rank in linked.ranks:
        monkeypatch.setattr(rank.connector._receiver, "_renewal_seconds", 0.01)
    scheduler.set_pause_state(PauseState.PAUSED_NEW)
    while lease.ends == first_end and not lease.outcome.done():
        linked.step()
    scheduler.set_pause_state(PauseState.UNPAUSED)
    assert lease.ends == lease.last_end
    assert lease.last_end > first_end


def test_another_prompt_cannot_collect_an_offer_and_one_that_nobody_collects_is_freed(linked, errors, monkeypatch, rng):
    change_settings(monkeypatch, linked.worker.connector.offers, lease_seconds=0.3)
    prompt = tokens(rng, 20)
    before = losses(linked)
    output = decode(linked, [*prompt[:-1], prompt[-1] ^ 1], prefill(linked, prompt).kv_transfer_params)
    assert output.outputs[0].finish_reason == "error"
    assert "does not have this prompt" in errors[0]
    assert (losses(linked) - before).tolist() == [0, 1, 0, 1]


def test_a_decode_server_with_another_cache_format_is_refused(linked, errors, monkeypatch, rng):
    expect_cache_dtype(linked, monkeypatch, "float8_e4m3fn")
    prompt = tokens(rng, 20)
    before = losses(linked)
    decode(linked, prompt, prefill(linked, prompt).kv_transfer_params)
    assert "differ in --kv-cache-dtype: float32 for prefill and float8_e4m3fn for decode" in errors[0]
    assert (losses(linked) - before).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("outcome", "cached_tokens", "counted"),
    [
        ("arrives", 256, Hits(queries=300, external_queries=300, external=299, p2p=299, transferred=299, cached=256)),
        ("fails", 0, Hits()),
        ("is recomputed", 0, Hits(queries=300, external_queries=300)),
    ],
)
def test_a_prompt_counts_as_a_hit_only_if_it_arrives(linked, monkeypatch, rng, outcome, cached_tokens, counted):
    prompt = tokens(rng, 300)
    linked.generate((prompt[:270], greedy(1)), ([0], greedy(1)))  # the second takes the decode rank's turn
    for rank in linked.ranks:  # two servers do not share host memory
        monkeypatch.setattr(rank.connector._offload, "look_up", lambda _: (0, 0))
    first = prefill(linked, prompt)
    assert first.num_cached_tokens == 256
    set_policy(linked, monkeypatch, recomputes=outcome == "is recomputed")
    if outcome != "arrives":
        expect_cache_dtype(linked, monkeypatch, "another")
    before = hits(linked)
    output = decode(linked, prompt, first.kv_transfer_params)
    assert (output.outputs[0].finish_reason == "error") == (outcome == "fails")
    assert (output.num_cached_tokens, Hits(*hits(linked) - before)) == (cached_tokens, counted)


def test_the_ranks_own_pages_before_a_lost_transfer_are_no_hit(linked, monkeypatch, rng):
    prompt = tokens(rng, 270)
    decode(linked, prompt, prefill(linked, prompt).kv_transfer_params)
    params = prefill(linked, prompt).kv_transfer_params
    expect_cache_dtype(linked, monkeypatch, "another")
    before = hits(linked)
    assert decode(linked, prompt, params).outputs[0].finish_reason == "error"
    assert Hits(*hits(linked) - before) == Hits()


@pytest.fixture
def pulled(linked, monkeypatch):
    """The blocks of each transfer that the decode server pulls. JAX fills their arrays as the bytes come in."""
    transport = linked.worker.connector.collector.transport
    transfers = []

    def connect(address, server=transport._server):
        def pull(*args, **options):
            transfers.append(connection.pull(*args, **options))
            return transfers[-1]

        connection = server.connect(address)
        return SimpleNamespace(pull=pull)

    monkeypatch.setattr(transport, "_connections", {})
    monkeypatch.setattr(transport, "_server", SimpleNamespace(connect=connect, await_pull=transport._server.await_pull))
    return transfers


@contextmanager
def dying_server(blocks, folder):
    """Its process, and the params that lead to it."""
    arrays = {f"{index}/{name}": array for index, block in enumerate(blocks) for name, array in block.items()}
    np.savez(folder / "blocks.npz", **arrays)
    command = [sys.executable, Path(__file__).with_name("dying_server.py"), folder / "blocks.npz"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield server, SOURCE | {"remote_port": int(server.stdout.readline())}
        finally:
            server.kill()


@pytest.mark.parametrize(("sent_signal", "recomputes"), [(signal.SIGKILL, True), (signal.SIGSTOP, False)])
def test_a_prefill_server_that_dies_or_freezes_in_mid_transfer_costs_only_its_request(
    linked, errors, pulled, checkpoint, monkeypatch, tmp_path, rng, sent_signal, recomputes
):
    prompt = tokens(rng, 200)
    decode(linked, prompt, prefill(linked, prompt).kv_transfer_params, max_tokens=1)
    real = jax.device_get(pulled.pop())
    assert linked.llm.reset_prefix_cache(reset_connector=True)
    linked.fill_caches_with_nan()
    set_policy(linked, monkeypatch, recomputes=recomputes)
    losses_before = losses(linked)
    hits_before = hits(linked)
    with dying_server(real, tmp_path) as (server, params):
        name = linked.add(prompt, with_params(params, 6))
        while not (pulled and all(array.is_ready() for array in jax.tree.leaves(pulled[0][:-1]))):
            assert name not in linked.finished
            linked.step()
        *pages, state = pulled[0]
        assert len(pages) == 2 and np.nanstd(real[0]["pages"]) > 0
        np.testing.assert_equal(jax.device_get(pages), real[:-1])
        assert not any(array.is_ready() for array in state.values())
        server.send_signal(sent_signal)
        if sent_signal == signal.SIGSTOP:  # let "timeout_seconds" pass
            monkeypatch.setattr(side_channel, "time", SimpleNamespace(monotonic=lambda: math.inf))
        (other,) = linked.generate((tokens(rng, 9), greedy(6)))
    lost = linked.finished.pop(name)
    if recomputes:
        assert_right(checkpoint, [other, lost])
    else:
        assert_right(checkpoint, [other])
        assert (lost.outputs[0].finish_reason, lost.outputs[0].token_ids) == ("error", [])
        assert "timed out" in errors[0]
    assert (losses(linked) - losses_before).tolist() == [0, 0, 0, 1]
    asked = 9 + 200 * recomputes
    assert Hits(*hits(linked) - hits_before) == Hits(queries=asked, external_queries=asked)


@pytest.mark.parametrize(
    ("line", "refusal"),
    [
        (b"\x80\x04K\x01.", "does not speak"),
        (b'{"version": 2}', "versions 2 and 1"),
        (b'{"version": 1, "action": "collect", "tickets": []}', "does not speak"),
        (b'{"version": 1, "action": "collect", "tickets": ["a"]}', "differ in the release"),
    ],
)
def test_the_side_channel_refuses_what_it_does_not_understand(linked, line, refusal):
    address = linked.worker.listener.getsockname()
    assert address[0] == "127.0.0.1"
    with socket.create_connection(address) as connection:
        connection.sendall(line + b"\n")
        assert refusal in json.loads(connection.makefile().readline())["refusal"]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ("text", "must be a JSON object"),
        ({"do_remote_decode": True}, "set max_tokens to 1"),
        ({"do_remote_decode": "yes"}, "true or false"),
        (SOURCE | {"do_remote_decode": True}, "at most one is true"),
        (SOURCE | {"remote_block_ids": [1]}, "'remote_block_ids'.* unchanged"),
        (SOURCE | {"remote_host": None}, "remote_host is missing"),
        (SOURCE | {"remote_port": 2**16}, "remote_port is missing"),
        (SOURCE | {"do_remote_prefill": False}, "'remote_host'.* remove it"),
    ],
)
def test_bad_params_are_refused_with_the_remedy(linked, params, message):
    with pytest.raises(VLLMValidationError, match=message):
        linked.add([1, 2], greedy(2, extra_args={"kv_transfer_params": params}))


@pytest.mark.parametrize(
    ("peers", "host", "is_refused"),
    [
        (["127.0.0.2/32"], "127.0.0.1", True),
        (["127.0.0.0/8"], "localhost", True),
        (["127.0.0.0/8"], "127.0.0.1", False),
    ],
)
def test_a_decode_server_collects_only_from_its_peers(linked, errors, monkeypatch, rng, peers, host, is_refused):
    change_settings(monkeypatch, linked.worker.connector.offers, lease_seconds=0.1 if is_refused else 30)
    scheduler = linked.core.scheduler
    prompt = tokens(rng, 9)
    monkeypatch.setattr(scheduler, "_transfers", replace(scheduler._transfers, peers=peers))
    decode(linked, prompt, prefill(linked, prompt).kv_transfer_params | {"remote_host": host}, max_tokens=1)
    assert ['not among the "peers"' in error for error in errors] == [True] * is_refused


def test_a_server_without_the_role_refuses_the_request(engine, monkeypatch):
    errors = record_errors(engine, monkeypatch)
    engine.generate(([1, 2], with_params(SOURCE, 2)))
    assert "lacks the kv_role for do_remote_prefill" in errors[0]
