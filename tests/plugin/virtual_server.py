"""The 397B's engine with no devices. Each step takes its price in `costs/`, and the host takes no time."""

import random
import shlex
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from vllm.v1.engine import EngineCoreOutput

from tests.deployments import deploy
from tests.flagship import FAST, serve_flagship
from tests.plugin.loop import build, make_request
from tests.slices import describe_slice
from vllm_ironwood.costs.prices import Chunk, Prices, RankLoad, StepLoad
from vllm_ironwood.planning.published import ACCEPTANCE_LENGTHS
from vllm_ironwood.plugin.cache.backends import layer_configs
from vllm_ironwood.plugin.config.deployment import size_pools
from vllm_ironwood.plugin.internals.cache_config import TwoGroups
from vllm_ironwood.plugin.scheduling.scheduler import DataParallelScheduler
from vllm_ironwood.plugin.scheduling.steps import PendingOutputs, RankOutputs, RankSchedules, plan_of
from vllm_ironwood.runner.host.packing import PackedStep, pack
from vllm_ironwood.runner.host.requests import RequestTable
from vllm_ironwood.runner.host.results import PendingResult
from vllm_ironwood.runner.plan import NOT_SAMPLED

FLAGS = f"--kv-cache-dtype fp8 {FAST}"
ANSWER_TOKEN = 1


class Launched(NamedTuple):
    schedules: RankSchedules
    outputs: RankOutputs
    end_seconds: float


@dataclass
class Tokens:
    real: int = 0
    padded: int = 0


class VirtualServer:
    """Like vLLM's engine, it schedules a step while the one before it runs."""

    def __init__(self, flags: str, *, measured_links: bool = False, buckets: Sequence[int] = (), seed: int = 0) -> None:
        self.config = serve_flagship(shlex.split(f"{FLAGS} {flags}"))
        self.deployment, _ = deploy(self.config, describe_slice())
        if buckets:
            vars(self.deployment)["token_buckets"] = tuple(sorted({*buckets, *self.deployment.token_buckets}))
        memory = size_pools(self.config, self.deployment, on_tpu=True)
        layers = layer_configs(self.deployment, state_slots=memory.state_slots)
        groups = TwoGroups().get_kv_cache_groups(self.config, layers)
        cache = TwoGroups().get_kv_cache_config_from_groups(self.config, groups, memory.pages)
        self.scheduler = build(DataParallelScheduler, self.config, cache, collect_stats=False)
        self.scheduler.coordinator.clock = lambda: self.seconds
        self.seconds = 0.0
        self.tokens = Tokens()
        self.last_schedules: RankSchedules | None = None
        # The scheduler keeps its own prices, at the bounds, as it would on hardware.
        self._prices = Prices.of(self.deployment, measured_links=measured_links)
        self._table = RequestTable(self.deployment)
        self._contexts = np.zeros(self.deployment.total_seqs, np.int64)
        self._in_flight: deque[Launched] = deque()
        self._rng = np.random.default_rng(seed)

    @property
    def is_idle(self) -> bool:
        return not (self._in_flight or self.scheduler.has_requests())

    def add(self, name: str, prompt: list[int], max_tokens: int, *, priority: int = 0) -> None:
        request = make_request(self.config, name, prompt, max_tokens, priority=priority)
        request.arrival_time = self.seconds
        self.scheduler.add_request(request)

    def step(self) -> list[EngineCoreOutput]:
        """Launch a step. If the devices then have two, or it is empty, let the clock run to the end of the oldest."""
        schedules = self.last_schedules = self.scheduler.schedule()
        start = self._in_flight[-1].end_seconds if self._in_flight else self.seconds
        outputs, seconds = self._run(schedules)
        self._in_flight.append(Launched(schedules, outputs, start + seconds))
        results = []
        while self._in_flight and (len(self._in_flight) == 2 or not seconds):
            ended = self._in_flight.popleft()
            self.seconds = max(self.seconds, ended.end_seconds)
            for client in self.scheduler.update_from_output(ended.schedules, ended.outputs).values():
                results += client.outputs
        return results

    def _run(self, schedules: RankSchedules) -> tuple[RankOutputs, float]:
        plan = plan_of(schedules, random.Random(0), page_tokens=self.deployment.paged.page_tokens, adapters={})
        self._table.update(plan)
        if not plan.scheduled:
            return RankOutputs.empty(self.deployment.ranks), 0
        step = pack(self._table, plan)
        self._table.advance(step.req_indices, step.tokens)
        assert step.size.bucket == schedules.bucket, "the metrics would report another bucket than the devices run"
        self.tokens.real += schedules.total_num_scheduled_tokens
        self.tokens.padded += self.deployment.ranks * step.size.bucket
        loads = [self._load(step, rank) for rank in range(self.deployment.ranks)]
        pending = PendingResult(step, np.zeros_like(self._contexts), self._sample(step), [], {}, None)
        return PendingOutputs(schedules, pending).get_output(), self._prices.seconds(StepLoad(step.size.bucket, loads))

    def _load(self, step: PackedStep, rank: int) -> RankLoad:
        """Read from the packed batch, as the devices would."""
        batch = step.batch
        decodes = int(batch.num_decodes[rank])
        keys = self._contexts[rank * self.deployment.max_num_seqs + batch.req_indices[rank, :decodes]].sum()
        starts = batch.starts[rank].tolist()
        prefills = range(decodes, batch.num_seqs[rank])
        chunks = [Chunk(starts[seq + 1] - starts[seq], int(batch.prefill_context[rank, seq])) for seq in prefills]
        if not step.size.splits:
            return RankLoad(decodes, int(keys), chunks)
        tokens, context, owner = (int(field[rank]) for field in batch.slices)
        return RankLoad(decodes, int(keys), chunks[:-1] if tokens and owner == rank else chunks, Chunk(tokens, context))

    def _sample(self, step: PackedStep) -> list[np.ndarray]:
        """Drafts are accepted so that the mean lengths are InferenceX's."""
        batch = step.batch
        reach = np.diff([0, *ACCEPTANCE_LENGTHS.values()])[: self.deployment.decode_tokens]
        counts = np.minimum((self._rng.random((len(batch.samples), 1)) < reach).sum(axis=1), batch.samples)
        self._contexts = np.where(batch.prefill_end, batch.prefill_end, self._contexts + counts)
        return [np.where(counts > index, ANSWER_TOKEN, NOT_SAMPLED) for index in range(len(reach))]
