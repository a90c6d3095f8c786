"""A step's results, on their way from the devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from vllm_ironwood.runner.host.packing import PackedStep
from vllm_ironwood.runner.host.prompt_logprobs import record_rounds
from vllm_ironwood.runner.plan import NO_TOKEN, NOT_A_NUMBER, Logprobs, Scores, StepResult


@dataclass(frozen=True)
class PendingResult:
    """It holds all that it needs, since later steps may have changed the request table by the time it is read."""

    step: PackedStep
    failed_prefills: Array  # by request index
    sampled: Sequence[Array]  # for each token of a decode, by request index
    scores: Sequence[Scores]  # likewise, or none
    prompt_rounds: dict[str, dict[int, Any]]  # by program
    expert_ids: Array | None  # [ranks, tokens, layers * top_k]

    def __post_init__(self) -> None:
        jax.copy_to_host_async(self._arrays)

    @property
    def _arrays(self) -> tuple:
        return self.failed_prefills, self.sampled, self.scores, self.prompt_rounds, self.expert_ids

    def wait(self) -> StepResult:
        """Call it in the order of the steps."""
        step = self.step
        failed_prefills, sampled, scores, prompt_rounds, expert_ids = jax.device_get(self._arrays)
        tokens = np.stack(sampled, axis=1)[step.req_indices]
        tokens[failed_prefills[step.req_indices] > 0] = NOT_A_NUMBER
        # A failure after an accepted draft may lie past the answer's end. If not, the next step meets it first.
        failed = np.flatnonzero((tokens[:, 0] == NO_TOKEN) | (tokens[:, 0] == NOT_A_NUMBER))
        failures = {step.request_ids[seq]: int(tokens[seq, 0]) for seq in failed}
        token_ids = tokens.tolist()
        for seq in np.flatnonzero(tokens.min(axis=1) < 0).tolist():
            token_ids[seq] = [token for token in token_ids[seq] if token >= 0]

        def prompt_scores(program: str) -> dict[str, Any]:
            chunks = step.scored_chunks.get(program, ())
            complete = record_rounds(chunks, prompt_rounds.get(program, {}), max_num_seqs=step.max_num_seqs)
            return {request: own for request, own in complete.items() if request not in failures}

        return StepResult(
            token_ids=token_ids,
            logprobs=_logprobs(scores, step.req_indices, step.logprob_token_ids) if scores else None,
            prompt_logprobs=prompt_scores("logprobs"),
            prompt_token_logprobs=prompt_scores("token_logprobs"),
            routed_experts={} if expert_ids is None else _routed_experts(expert_ids, step, token_ids),
            failures=failures,
        )


def _logprobs(scores: Sequence[Scores], req_indices: np.ndarray, named: Mapping[int, Sequence[int]]) -> Logprobs:
    """A request that names tokens gets them in place of the likeliest."""
    stacked = jax.tree.map(lambda *by_token: np.stack(by_token, axis=1)[req_indices], *scores)
    token_ids, values, ranks = stacked.logprobs
    if named:
        more = max(1 + max(map(len, named.values())) - values.shape[2], 0)
        token_ids, values = (np.pad(array, [(0, 0), (0, 0), (0, more)]) for array in (token_ids, values))
    for seq, own in named.items():
        token_ids[seq, :, 1 : 1 + len(own)] = own
        values[seq, :, 1 : 1 + len(own)] = stacked.of_token_ids[seq, :, : len(own)]
    return Logprobs(*(array.reshape(-1, *array.shape[2:]) for array in (token_ids, values, ranks)))


def _routed_experts(expert_ids: np.ndarray, step: PackedStep, sampled: list[list[int]]) -> dict[str, np.ndarray]:
    """Record the step's routing, and return what is due to the requests that have sampled."""
    for chunk in step.chunks:
        own = expert_ids[chunk.rank, chunk.start : chunk.start + len(chunk.positions)]
        step.routings[chunk.req_idx].record(own, start=chunk.positions.start)
    due = {}
    for request_id, req_idx, tokens in zip(step.request_ids, step.req_indices.tolist(), sampled, strict=True):
        routing = step.routings[req_idx]
        if tokens and not step.batch.prefill_end[req_idx]:  # a decode: the last token, and the accepted drafts
            index = step.batch.sample_index[req_idx]
            routing.record(
                expert_ids[req_idx // step.max_num_seqs, index : index + len(tokens)], start=routing.computed
            )
        if tokens:
            due[request_id] = routing.take()
    return due
