"""Collects the logprobs of a prompt's own tokens, chunk by chunk."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vllm_ironwood.runner.plan import Logprobs, NewRequest
from vllm_ironwood.specs import Deployment, round_up


class PromptScores:
    """Row i of `logprobs` scores the token that follows position `positions[i]`."""

    def __init__(self, request: NewRequest, token_ids: np.ndarray) -> None:
        self.request_id = request.id
        self.token_ids = token_ids
        self.positions = range(request.sampling.prompt_logprobs_start, len(token_ids) - 1)
        shape = (len(self.positions), 1 + (request.sampling.prompt_logprobs or 0))
        self.logprobs = Logprobs(np.empty(shape, np.int32), np.empty(shape, np.float32), np.empty(shape[0], np.int32))


@dataclass(frozen=True)
class PromptChunk:
    scores: PromptScores
    rank: int
    index: int  # of the chunk's first token among its rank's
    positions: range

    @property
    def scored(self) -> np.ndarray:
        wanted = self.scores.positions
        return np.arange(max(self.positions.start, wanted.start), min(self.positions.stop, wanted.stop))

    @property
    def scored_indices(self) -> np.ndarray:
        return self.scored - self.positions.start + self.index


def scoring_rounds(chunks: Sequence[PromptChunk], deployment: Deployment) -> dict[int, np.ndarray]:
    """The logprobs program takes `max_num_seqs` tokens of each rank, so a prompt goes through it in rounds.

    Return the targets, i32[ranks, max_num_seqs], of each round that is needed, by the index of its first token.
    """
    size = deployment.max_num_seqs
    targets = np.full((deployment.ranks, round_up(deployment.max_tokens, size)), -1, np.int32)
    for chunk in chunks:
        targets[chunk.rank, chunk.scored_indices] = chunk.scores.token_ids[chunk.scored + 1]
    rounds = {first: targets[:, first : first + size] for first in range(0, targets.shape[1], size)}
    return {first: round_targets for first, round_targets in rounds.items() if round_targets.max() >= 0}


def record_rounds(
    chunks: Sequence[PromptChunk], rounds: dict[int, Logprobs], *, max_num_seqs: int
) -> dict[str, Logprobs]:
    """Store the rounds' results, and return the logprobs of the prompts that are now complete."""
    for chunk in chunks:
        indices = chunk.scored_indices
        rows = chunk.scored - chunk.scores.positions.start
        whole = chunk.scores.logprobs
        for first, result in rounds.items():
            here = (indices >= first) & (indices < first + max_num_seqs)
            found = chunk.rank * max_num_seqs + indices[here] - first
            whole.token_ids[rows[here]] = result.token_ids[found, : whole.token_ids.shape[1]]
            whole.values[rows[here]] = result.values[found, : whole.values.shape[1]]
            whole.ranks[rows[here]] = result.ranks[found]
    complete = [chunk.scores for chunk in chunks if chunk.positions.stop == len(chunk.scores.token_ids)]
    return {scores.request_id: scores.logprobs for scores in complete}
