"""The ways to fill the next step with the prompts at hand, each with its price."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_ironwood.costs.prices import Chunk, Prices, RankLoad, StepLoad
from vllm_ironwood.costs.split import slice_tokens
from vllm_ironwood.plugin.scheduling.prefill_budget import PrefillBudget

LAUNCH_SECONDS = 1e-3  # assumed: what a step costs beyond its kernels. It decides only for very small models


class Prompt(NamedTuple):
    turn: tuple[int, float]  # its priority and its time of arrival; the lowest goes first
    id: str
    context: int
    tokens: int  # the most that its next chunk can have
    tokens_left: int


class Demand(NamedTuple):
    """One rank's."""

    budget: PrefillBudget  # for the largest step
    prompts: list[Prompt]  # that the step could take, in the rank's order
    queued: list[str]  # the ids of those that could run too, if it were larger


@dataclass
class Choice:
    step_tokens: int  # the most that a rank may have
    splits: dict[int, Prompt] = field(default_factory=dict)  # by owner
    chunks: dict[Prompt, int] = field(default_factory=dict)  # their tokens
    seconds: float = 0

    def covers(self, other: "Choice") -> bool:
        return all(self.chunks.get(prompt, 0) >= tokens for prompt, tokens in other.chunks.items())


def choices(prices: Prices, demands: Sequence[Demand], sizes: Sequence[int]) -> Iterator[Choice]:
    """For each of `sizes`, the step in which every rank keeps to its own prompts, and any in which some are split."""
    deployment = prices.deployment
    for size in sizes:
        budgets = [demand.budget.within(size) for demand in demands]
        whole = Choice(size)
        for budget, demand in zip(budgets, demands, strict=True):
            for prompt in demand.prompts:
                if tokens := budget.grant(prompt.id, prompt.tokens, context=prompt.context):
                    whole.chunks[prompt] = tokens
        if not size or size in deployment.token_buckets:
            yield _priced(prices, demands, whole, {})
        if size in deployment.split_buckets:
            split = Choice(size, chunks=dict(whole.chunks))
            slices: dict[int, Chunk] = {}
            for first in range(0, deployment.ranks, deployment.split_ranks):
                slices |= _split_one(split, deployment.group_of(first), demands, budgets)
            if slices:
                yield _priced(prices, demands, split, slices)


def _split_one(
    choice: Choice, group: range, demands: Sequence[Demand], budgets: Sequence[PrefillBudget]
) -> dict[int, Chunk]:
    """Give the group's spare room to the first prompt that its own rank cuts short. Return the slices, by rank."""
    cut_short = [
        (prompt, rank)
        for rank in group
        for prompt in demands[rank].prompts
        if 0 < choice.chunks.get(prompt, 0) < prompt.tokens
    ]
    if not cut_short:
        return {}
    prompt, owner = min(cut_short)
    here = choice.chunks[prompt]
    others = [budgets[rank] for rank in group if rank != owner]
    room = sum(other.room(prompt.context) for other in others)
    # Where most ranks have prompts, later steps will be large anyway, and the rest of this one rides in them for less.
    if not room or room < sum(other.granted_tokens for other in others):
        return {}
    lent = min(room, prompt.tokens - here)
    choice.splits[owner] = prompt
    choice.chunks[prompt] += lent
    taken = [budgets[rank].decode_tokens + budgets[rank].granted_tokens - here * (rank == owner) for rank in group]
    sizes = dict(zip(group, slice_tokens(here + lent, taken, owner=group.index(owner)), strict=True))
    slices = {}
    context = prompt.context
    for rank in sorted(group, key=lambda rank: rank == owner):
        slices[rank] = Chunk(sizes[rank], context)
        context += sizes[rank]
    return slices


def _priced(prices: Prices, demands: Sequence[Demand], choice: Choice, slices: dict[int, Chunk]) -> Choice:
    """The decodes' keys are left out, since they cost the same in every choice."""
    deployment = prices.deployment
    loads = []
    busiest = 0.0
    for rank, (budget, prompts, _) in enumerate(demands):
        whole = (prompt for prompt in prompts if prompt in choice.chunks and prompt != choice.splits.get(rank))
        chunks = [Chunk(choice.chunks[prompt], prompt.context) for prompt in whole]
        part = slices.get(rank)
        loads.append(RankLoad(budget.decode_tokens // deployment.decode_tokens, 0, chunks, part))
        own = budget.decode_tokens + sum(chunk.tokens for chunk in chunks)
        busiest = max(busiest, own + (part.tokens if part else 0))
    bucket = deployment.bucket_for(min(busiest, deployment.max_tokens), split=bool(slices))
    choice.seconds = LAUNCH_SECONDS + prices.seconds(StepLoad(bucket, loads))
    return choice
