"""vLLM's engine, in this process."""

import itertools
import socket
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import KVTransferConfig
from vllm.sampling_params import RequestOutputKind

from tests.oracle import FLOAT32_LIMIT
from tests.plugin.stand_ins import holds_nothing

HOST_BYTES = 8 << 20  # of an engine that offloads

_request_ids = (f"request-{number}" for number in itertools.count())


def greedy(max_tokens, **changes):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 0, **changes})


def tokens(rng, count):
    return rng.integers(256, size=count).tolist()


def chosen_logprobs(output):
    answer = output.outputs[0]
    return np.array([step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)])


def assert_right(checkpoint, outputs):
    for output in outputs:
        errors = checkpoint.errors(output.prompt_token_ids, output.outputs[0].token_ids, chosen_logprobs(output))
        assert errors.max() < FLOAT32_LIMIT


@contextmanager
def compilations():
    events = []

    def record(event, _seconds, **_):
        if "/compile/" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


@contextmanager
def after_each_draft(engine, visit):
    """`visit(computed, next_tokens)` sees each running request's last token and drafts, and may change the drafts."""
    runner = engine.runner
    real = engine.runner.programs["draft"]

    def draft(caches, weights, checked):
        caches, progress = real(caches, weights, checked)
        next_tokens = np.array(progress.tokens)
        for req_idx in np.flatnonzero(np.asarray(checked.sampled[0]) >= 0):
            visit(int(np.asarray(progress.computed)[req_idx]), next_tokens[req_idx])
        return caches, replace(progress, tokens=jax.device_put(next_tokens, progress.tokens.sharding))

    with mock.patch.dict(runner.programs, draft=draft):
        yield


def with_told_drafts(engine, prompt, params, answer, right):
    """Random weights guess nothing, so the drafts are taken from `answer`: each time, the next of `right` are right."""
    drafts = engine.runner.deployment.drafts
    text = [*prompt, *answer, *[0] * 2 * drafts]
    positions = []

    def tell(computed, next_tokens):
        positions.append(computed)
        next_tokens[1:] = text[computed + 1 : computed + 1 + drafts]
        next_tokens[1 + next(right) :][:1] ^= 1

    with after_each_draft(engine, tell):
        (output,) = engine.generate((prompt, params))
    return output, np.diff(positions)


def transfer_config():
    """For an engine that plays a prefill and a decode server, on a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return KVTransferConfig(kv_connector="IronwoodConnector", kv_role="kv_both", kv_port=port)


class Engine:
    def __init__(self, folder, *, drafts=0, **flags):
        """By default there is one token bucket, so that few programs are compiled."""
        defaults = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 512}
        defaults["enable_prefill_hold"] = None  # as in `vllm serve`
        defaults["language_model_only"] = not Path(folder, "preprocessor_config.json").exists()
        if drafts:
            flags["speculative_config"] = {"method": "mtp", "num_speculative_tokens": drafts}
        args = EngineArgs(model=str(folder), use_tqdm_on_load=False, **{"disable_log_stats": True} | defaults | flags)
        self.llm = LLMEngine.from_engine_args(args)
        self.core = self.llm.engine_core.engine_core
        self.worker = self.core.model_executor.driver_worker.worker
        self.runner = self.worker.runner
        self.ranks = self.core.scheduler.ranks
        self.finished = {}

    def add(self, prompt, params, salt=None):
        request_id = next(_request_ids)
        params.output_kind = RequestOutputKind.FINAL_ONLY
        self.llm.add_request(request_id, {"prompt_token_ids": prompt} | ({"cache_salt": salt} if salt else {}), params)
        return request_id

    def step(self):
        self.finished |= {output.request_id: output for output in self.llm.step() if output.finished}

    def drain(self):
        while self.llm.has_unfinished_requests() or self.core.scheduler.has_requests() or self.core.batch_queue:
            self.step()

    def generate(self, *requests):
        """Run (prompt, params) pairs together."""
        request_ids = [self.add(*request) for request in requests]
        self.drain()
        return [self.finished.pop(request_id) for request_id in request_ids]

    @contextmanager
    def counting_steps(self):
        """How many steps hold a prompt back, split a chunk, and split one while another request has tokens."""
        counts = Counter()
        coordinator = self.core.scheduler.coordinator
        real = coordinator.schedule

        def schedule(throttle_prefills):
            step = real(throttle_prefills)
            counts["held"] += bool(step.held_prompts)
            counts["split"] += bool(step.slices)
            counts["split beside others"] += 0 < len(step.slices) < len(step.num_scheduled_tokens)
            return step

        with mock.patch.object(coordinator, "schedule", schedule):
            yield counts

    @contextmanager
    def seeing_requests(self):
        """The schedulers' own record of each request that is added meanwhile."""
        seen = []
        real = self.core.scheduler.add_request
        with mock.patch.object(
            self.core.scheduler, "add_request", lambda request: (seen.append(request), real(request))
        ):
            yield seen

    def metric(self, name, **labels):
        """Prometheus's figure, added up over the labels that are not given."""
        found = [metric for metric in self.llm.get_metrics() if metric.name == f"vllm:{name}"]
        assert found
        return sum(metric.value for metric in found if labels.items() <= metric.labels.items())

    def as_new(self):
        """The body of a fixture that lends this engine to one test."""
        self.fill_caches_with_nan()
        yield self
        self.drain()
        self.finished.clear()
        self.assert_nothing_is_held()

    def fill_caches_with_nan(self):
        """Whatever a later request reads without having written it then shows."""
        if not self.llm.has_unfinished_requests():
            assert self.llm.reset_prefix_cache()
        caches = self.runner.caches
        states, pages = jax.tree.map(
            lambda array: jax.device_put(
                np.full(array.shape, 255 if array.dtype == np.uint8 else jnp.nan, array.dtype), array.sharding
            ),
            (caches.states, caches.pages),
        )
        self.runner.caches = replace(caches, states=states, pages=pages)

    def assert_nothing_is_held(self):
        assert not self.runner.table.req_idx_of
        for rank in self.ranks:
            assert holds_nothing(rank)
