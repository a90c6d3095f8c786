"""Runs steps. `execute` and `sample` only launch programs; `PendingResult.wait` is where a step waits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.parallel.arrays import to_devices
from vllm_ironwood.runner.batch import step_sizes
from vllm_ironwood.runner.device.drafting import Checked
from vllm_ironwood.runner.device.encoding import PatchBatch, frames_of, patch_batches
from vllm_ironwood.runner.device.sampling.grammar import mask_transfers
from vllm_ironwood.runner.device.sampling.processors import LogitsProcessors
from vllm_ironwood.runner.device.sampling.thinking import Thinking
from vllm_ironwood.runner.host.mover import Mover
from vllm_ironwood.runner.host.packing import PackedStep, pack
from vllm_ironwood.runner.host.prompt_logprobs import scoring_rounds
from vllm_ironwood.runner.host.requests import RequestTable
from vllm_ironwood.runner.host.results import PendingResult
from vllm_ironwood.runner.plan import NewRequest, Sampling, Scores, StepPlan
from vllm_ironwood.runner.programs import Signatures
from vllm_ironwood.specs import Deployment, LowRank


@dataclass(frozen=True)
class Forwarded:
    """A step whose forward pass is launched."""

    step: PackedStep
    packed: Array
    hidden: Array
    failed_prefills: Array  # by request index
    expert_ids: Array | None


class Runner:
    def __init__(
        self, deployment: Deployment, shapes: Signatures, programs: Mapping[str, Callable], weights: QwenWeights
    ) -> None:
        self.deployment = deployment
        self.shapes = shapes
        self.programs = programs
        self.weights = weights
        self.table = RequestTable(deployment)
        self.restore_state()
        self.mover = Mover(deployment, shapes.scalar.sharding.mesh, programs) if deployment.pages_per_move else None

    def free_state(self) -> None:
        """Give up the pools, the tables and the adapters on the devices. No request may be running."""
        self.wait_until_idle()
        for array in jax.tree.leaves(self._state):
            array.delete()
        self.table.encoder_cache.clear()
        self.table.adapters.clear()

    def restore_state(self) -> None:
        self.caches, self.processors, self.masks, self.progress, self.adapters = self.programs["zero_state"]()
        self.thinking = to_devices(_zeros(self.shapes.thinking), self.shapes.thinking)
        self._send_logprob_token_ids()

    def update(self, plan: StepPlan) -> None:
        """Admit and release the plan's requests. It comes first in every step, even one that computes nothing."""
        named_before = dict(self.table.logprob_token_ids)
        self.table.update(plan)
        if self.table.logprob_token_ids != named_before:
            self._send_logprob_token_ids()
        for slot, adapter in self.table.adapters.take_unsent().items():
            self._set_adapter(slot, adapter.updates)
        for request in plan.admitted:
            req_idx = self.table.req_idx_of[request.id]
            if request.sampling.has_processors:
                self._set_processors(req_idx, request)
            if request.cached_pages:
                self._set_pages(req_idx, request.cached_pages)
        self.table.encoder_cache.forget(plan.forgotten)
        self._encode_mm_items(plan.to_encode)

    def execute(self, plan: StepPlan) -> Forwarded:
        step = pack(self.table, plan)
        self.table.advance(step.req_indices, step.tokens)
        return self._forward(step)

    def sample(
        self, forwarded: Forwarded, constrained: Sequence[str] = (), masks: np.ndarray | None = None
    ) -> PendingResult:
        """`masks` has `decode_tokens` sets of allowed-token bits for each request in `constrained`."""
        step = forwarded.step
        hidden = forwarded.hidden
        before = self.progress
        if masks is not None:
            self._set_masks([self.table.req_idx_of[request_id] for request_id in constrained], masks)
        sampled, processed = self._sample(forwarded, with_budgets=self.table.has_budget[step.req_indices].any())
        wants_logprobs = self.table.wants_logprobs[step.req_indices].any()
        scores = (processed or self._score_samples(step, hidden, sampled)) if wants_logprobs else []
        prompt_rounds = {program: self._score_prompts(program, step, hidden) for program in step.scored_chunks}
        result = PendingResult(step, forwarded.failed_prefills, sampled, scores, prompt_rounds, forwarded.expert_ids)
        if self.deployment.drafts:
            checked = Checked(forwarded.packed, hidden, sampled, before, self.progress)
            self.caches = self.programs[f"draft_keys_{step.size}"](self.caches, self.weights, checked)
            self.caches, self.progress = self.programs["draft"](self.caches, self.weights, checked)
        return result

    def move_blocks(self) -> None:
        """Between two steps, launch the copies to and from the host that are due."""
        if self.mover:
            self.caches = self.mover.advance(self.caches)

    def drafts(self, step: PackedStep) -> list[list[int]]:
        """The latest drafts of the step's requests. This waits for the devices."""
        return np.asarray(self.progress.tokens)[step.req_indices, 1:].tolist()

    def probe(self) -> None:
        """Run an empty step to its end. It changes nothing, and raises if the devices cannot run it."""
        self.sample(self.execute(StepPlan())).wait()

    def warm_up(self) -> None:
        """Run every program on nothing, so that one that cannot run stops the start-up and not a request."""
        step = pack(self.table, StepPlan())
        for size in step_sizes(self.deployment):
            self.sample(forwarded := self._forward(replace(step, size=size))).wait()
        self._set_processors(0, NewRequest("", rank=0, token_ids=(), prompt_length=0, sampling=Sampling()))
        self._set_masks([0], np.zeros((self.deployment.decode_tokens, 1), np.int32))
        self._set_pages(0, [0])
        for bucket in self.deployment.patch_buckets:
            self._encode(PatchBatch.of([], self.deployment, at_least=bucket))
        if self.deployment.lora:
            self._set_adapter(1, _zeros(self.shapes.new_adapter))
        if self.deployment.thinking:
            self._sample(forwarded, with_budgets=True)
        for program, targets in ("logprobs", step.batch.samples), ("token_logprobs", self.logprob_token_ids):
            jax.block_until_ready(self._score(program, forwarded.hidden, step.batch.sample_index, targets))
        if self.mover:
            self.caches = self.mover.warm_up(self.caches)
        self.wait_until_idle()

    def wait_until_idle(self) -> None:
        jax.block_until_ready(self._state)

    @property
    def _state(self) -> tuple:
        return (
            self.caches,
            self.processors,
            self.masks,
            self.progress,
            self.adapters,
            self.thinking,
            self.logprob_token_ids,
        )

    def _forward(self, step: PackedStep) -> Forwarded:
        packed = to_devices(step.packed, self.shapes.packed)
        forward = self.programs[f"forward_{step.size}"]
        self.caches, *results = forward(self.caches, self.weights, self.progress, packed, self.adapters)
        return Forwarded(step, packed, *results)

    def _sample(self, forwarded: Forwarded, *, with_budgets: bool) -> tuple[tuple[Array, ...], list[Scores]]:
        program = self.programs["sample_with_budgets" if with_budgets else "sample"]
        processors = replace(self.processors, thinking=self.thinking if with_budgets else None)
        to_score = self.logprob_token_ids if self.deployment.returns_processed else None
        processors, self.progress, sampled, processed = program(
            processors, self.weights.vocabulary, forwarded.hidden, self.masks, self.progress, forwarded.packed, to_score
        )
        self.processors = replace(processors, thinking=None)
        self.thinking = processors.thinking or self.thinking
        return sampled, processed

    def _encode_mm_items(self, to_encode: Mapping[str, Sequence[int]]) -> None:
        encoder_cache = self.table.encoder_cache
        new = []
        for request_id, indices in to_encode.items():
            req_idx = self.table.req_idx_of[request_id]
            new += [(req_idx // self.deployment.max_num_seqs, self.table.mm_items[req_idx][i]) for i in indices]
        # vLLM does not report an item as dropped if its key comes back in the same step, perhaps at another size.
        encoder_cache.forget((rank, mm_item.key) for rank, mm_item in new)
        frames = [frame for rank, mm_item in new for frame in frames_of(mm_item, encoder_cache.add(rank, mm_item))]
        for batch in patch_batches(frames, self.deployment):
            self._encode(batch)

    def _encode(self, batch: PatchBatch) -> None:
        bucket = len(batch.patches.pixels)
        batch = to_devices(batch, self.shapes.patches[bucket])
        self.caches = self.programs[f"encode_{bucket}"](self.caches, self.weights.vision, batch)

    def _set_pages(self, req_idx: int, pages: Sequence[int]) -> None:
        padded = np.pad(np.array(pages, np.int32), (0, self.deployment.page_table_columns - len(pages)))
        arguments = to_devices((padded, np.int32(req_idx)), (self.shapes.new_pages, self.shapes.scalar))
        self.caches = self.programs["set_pages"](self.caches, *arguments)

    def _set_processors(self, req_idx: int, request: NewRequest) -> None:
        new = LogitsProcessors.of(request, self.deployment)
        arguments = to_devices((new, np.int32(req_idx)), (self.shapes.new_processors, self.shapes.scalar))
        self.processors = self.programs["set_rules"](self.processors, *arguments)
        if markers := self.deployment.thinking:
            own = Thinking.of(request.sampling.thinking_budget, request.token_ids, markers)
            arguments = to_devices((own, np.int32(req_idx)), (self.shapes.new_thinking, self.shapes.scalar))
            self.thinking = self.programs["set_budget"](self.thinking, *arguments)

    def _set_masks(self, req_indices: list[int], masks: np.ndarray) -> None:
        for transfer in mask_transfers(req_indices, masks, self.deployment):
            arguments = to_devices(transfer, (self.shapes.new_masks, self.shapes.new_mask_places))
            self.masks = self.programs["set_masks"](self.masks, *arguments)

    def _set_adapter(self, slot: int, updates: Mapping[str, LowRank]) -> None:
        arguments = to_devices((updates, np.int32(slot - 1)), (self.shapes.new_adapter, self.shapes.scalar))
        self.adapters = self.programs["set_adapter"](self.adapters, *arguments)

    def _send_logprob_token_ids(self) -> None:
        token_ids = np.full(self.shapes.logprob_token_ids.shape, -1, np.int32)
        for req_idx, own in self.table.logprob_token_ids.items():
            token_ids[req_idx, : len(own)] = own
        self.logprob_token_ids = to_devices(token_ids, self.shapes.logprob_token_ids)

    def _score_samples(self, step: PackedStep, hidden: Array, sampled: Sequence[Array]) -> list[Scores]:
        def scores(indices: np.ndarray, tokens: Array) -> Scores:
            logprobs = self._score("logprobs", hidden, indices, tokens)
            if not step.logprob_token_ids:
                return Scores(logprobs, None)
            return Scores(logprobs, self._score("token_logprobs", hidden, indices, self.logprob_token_ids))

        return [scores(step.batch.sample_index + offset, tokens) for offset, tokens in enumerate(sampled)]

    def _score_prompts(self, program: str, step: PackedStep, hidden: Array) -> dict[int, Any]:
        offsets = np.tile(np.arange(self.deployment.max_num_seqs, dtype=np.int32), self.deployment.ranks)
        each = self.shapes.targets[program].shape[1:]
        rounds = scoring_rounds(step.scored_chunks[program], self.deployment, each=each)
        return {first: self._score(program, hidden, first + offsets, targets) for first, targets in rounds.items()}

    def _score(self, program: str, hidden: Array, indices: np.ndarray, targets: np.ndarray | Array) -> Any:
        arguments = to_devices((indices, targets), (self.shapes.by_request, self.shapes.targets[program]))
        return self.programs[program](self.weights.vocabulary, hidden, *arguments)


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)
