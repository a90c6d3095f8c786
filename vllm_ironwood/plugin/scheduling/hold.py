"""Decides whether prompts wait for other ranks' prompts, and so how large the next step is.

A step pads every rank to the busiest one's bucket, and all decoding requests sit through the padding. Holding a prompt
lets others arrive to fill it. So each choice is scored as the worth of its prefills less its price, where a chunk is
worth what it would cost in a step with no padding. A prompt's worth rises with the time that it has lost, until even a
step that is mostly padding pays.

The scores are in the cost model's seconds, so they hold on hardware that is uniformly slower. Only the longest wait is
in real ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_ironwood.costs.prices import Chunk, Prices, RankLoad, StepLoad
from vllm_ironwood.costs.service import ARRIVAL_SECONDS, PATIENCE
from vllm_ironwood.plugin.scheduling.choices import Choice, Prompt

LEAST_PATIENCE = 1e-9  # below it no prompt would wait, and the scores could overflow
FREE_PADDING = 0.05  # as a fraction of a prefill's worth: what is never worth a wait


class Lost(NamedTuple):
    """Seconds by which prompts have been set back."""

    modelled: float = 0
    real: float = 0


@dataclass(frozen=True)
class Worth:
    """The seconds that prefill adds to a step in which every rank is full."""

    per_token: float
    per_pair: float  # of a token and one before it

    @classmethod
    def of(cls, prices: Prices) -> "Worth":
        deployment = prices.deployment
        tokens = deployment.max_tokens
        context = deployment.model.max_positions

        def seconds(tokens: int, context: int) -> float:
            load = RankLoad(chunks=[Chunk(tokens, context)])
            return prices.seconds(StepLoad(deployment.bucket_for(tokens), [load] * deployment.ranks))

        decodes = min(deployment.max_num_seqs, tokens // 2)
        per_token = (seconds(tokens, 0) - seconds(decodes, 0)) / (tokens - decodes)
        per_pair = (seconds(tokens, context) - seconds(tokens, 0)) / tokens / context
        return cls(max(per_token, per_pair) / deployment.ranks, per_pair / deployment.ranks)

    def of_chunk(self, prompt: Prompt, tokens: int) -> float:
        return tokens * (self.per_token + self.per_pair * prompt.context)

    def rate(self, choice: Choice) -> float:
        return sum(self.of_chunk(prompt, tokens) for prompt, tokens in choice.chunks.items()) / choice.seconds


class PrefillHold:
    def __init__(self, worth: Worth, *, ranks: int, ttft_weight: float, max_wait_seconds: float) -> None:
        self._worth = worth
        self._ranks = ranks
        self._ttft_weight = ttft_weight
        self._max_wait_seconds = max_wait_seconds
        self._lost: dict[str, Lost] = {}
        self._arrivals = 0.0  # each fades over `ARRIVAL_SECONDS`
        self._setback = 0.0  # the fraction of the last step that its prompts lost
        self._last_seconds = 0.0  # its price

    def advance(self, request_ids: Sequence[str], *, real_seconds: float) -> None:
        """Call it before each step, with all prompts that could run, and the time since the last one was scheduled."""
        self._arrivals *= math.exp(-self._last_seconds / ARRIVAL_SECONDS)
        lost = {}
        for request_id in request_ids:
            if before := self._lost.get(request_id):
                modelled = before.modelled + self._setback * self._last_seconds
                lost[request_id] = Lost(modelled, before.real + self._setback * real_seconds)
            else:
                lost[request_id] = Lost()
                self._arrivals += 1
        self._lost = lost

    def choose(self, choices: Sequence[Choice], prompts: Sequence[Prompt], *, unheld: Choice, decodes: int) -> Choice:
        """`unheld` is what the step would be with no hold, and `decodes` counts those for whom prompts may wait."""
        chosen = unheld
        is_overdue = any(lost.real >= self._max_wait_seconds for lost in self._lost.values())
        chance = min((self._arrivals - 1) / self._ranks, 1)  # that a rank gets a prompt soon; one is no sign of more
        patience = PATIENCE * decodes * chance / self._ttft_weight
        if unheld.chunks and patience > LEAST_PATIENCE and not is_overdue:
            choices = _with_short_prompts(choices)
            step_seconds = min(choice.seconds for choice in choices)
            premiums = {prompt: self._premium(prompt, patience, step_seconds) for prompt in prompts}

            def score(choice: Choice) -> float:
                chunks = choice.chunks.items()
                return sum(premiums[one] * self._worth.of_chunk(one, tokens) for one, tokens in chunks) - choice.seconds

            chosen = max(choices, key=score)
        self._setback = max(1 - self._worth.rate(chosen) / self._worth.rate(unheld), 0) if unheld.chunks else 0
        self._last_seconds = chosen.seconds
        return chosen

    def _premium(self, prompt: Prompt, patience: float, step_seconds: float) -> float:
        """How many times its worth a chunk of this prompt may cost, if it would otherwise lose one more step."""
        worth_left = self._worth.of_chunk(prompt, prompt.tokens_left)
        return 1 + FREE_PADDING + (self._lost[prompt.id].modelled + step_seconds) / (patience * worth_left)


def _with_short_prompts(choices: Sequence[Choice]) -> Sequence[Choice]:
    """A prompt that can end in the smallest step with any room, such as one that a cache hit covers, is never held."""
    with_room = [choice for choice in choices if choice.step_tokens]
    smallest = min(with_room, key=lambda choice: choice.step_tokens)
    return with_room if any(tokens == prompt.tokens_left for prompt, tokens in smallest.chunks.items()) else choices
