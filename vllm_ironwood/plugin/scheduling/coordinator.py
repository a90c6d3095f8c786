"""Decides what no rank can decide alone: where a request goes, and what each rank may prefill in a step."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace

from vllm.v1.request import Request

from vllm_ironwood.costs.split import slice_tokens
from vllm_ironwood.plugin.config.settings import Settings
from vllm_ironwood.plugin.scheduling.adapters import key_of, open_adapters
from vllm_ironwood.plugin.scheduling.choices import Choice, Demand, Prompt, choices
from vllm_ironwood.plugin.scheduling.hold import PrefillHold, Worth
from vllm_ironwood.plugin.scheduling.placement import place
from vllm_ironwood.plugin.scheduling.rank_scheduler import RankScheduler
from vllm_ironwood.plugin.scheduling.steps import RankSchedules


class Coordinator:
    def __init__(self, ranks: Sequence[RankScheduler], settings: Settings) -> None:
        self._ranks = ranks
        self._turns = itertools.cycle(ranks) if settings.placement == "round_robin" else None
        self._prices = ranks[0].prices
        self._deployment = ranks[0].deployment
        self._worth = Worth.of(self._prices)
        config = ranks[0].scheduler_config
        limits = {"ttft_weight": config.prefill_hold_ttft_weight, "max_wait_seconds": config.prefill_hold_max_wait}
        self._hold = (
            PrefillHold(self._worth, ranks=len(ranks), **limits) if settings.sizes.holds_prefills(len(ranks)) else None
        )
        self.clock = time.monotonic
        self._last_scheduled = 0.0

    def place(self, request: Request) -> RankScheduler:
        return next(self._turns) if self._turns else place(request, self._ranks, spreads_prompts=bool(self._hold))

    def schedule(self, throttle_prefills: bool) -> RankSchedules:
        adapters = self._share_adapter_slots()
        decodes = [rank.count_decodes() for rank in self._ranks]
        spares_decodes = any(decodes)
        demands = [
            rank.demand(own, spares_decodes=spares_decodes) for rank, own in zip(self._ranks, decodes, strict=True)
        ]
        chosen, unheld = self._choose(demands)
        schedules = self._plan(chosen, demands, throttle_prefills)
        schedules.held_prompts = sum(chosen.chunks.get(prompt, 0) < tokens for prompt, tokens in unheld.chunks.items())
        schedules.adapters = adapters
        return schedules

    def _share_adapter_slots(self) -> set[str]:
        """Tell the ranks which adapters may start a request, and return all that are needed now or later."""
        if not self._deployment.lora:
            return set()
        requests = [
            own for rank in self._ranks for own in rank.requests.values() if own.lora_request and not own.is_finished()
        ]
        opened = open_adapters(requests, slots=self._deployment.lora.slots, by_priority=self._ranks[0].is_by_priority)
        for rank in self._ranks:
            rank.open_adapters = opened
        return set(filter(None, map(key_of, requests)))

    def _choose(self, demands: Sequence[Demand]) -> tuple[Choice, Choice]:
        """Return the step to take, and the one that it would be with no hold."""
        prompts = [prompt for demand in demands for prompt in demand.prompts]
        buckets = self._deployment.all_buckets
        sizes = [0, *buckets] if self._hold else self._deployment.split_buckets
        if not self._ranks[0].scheduler_config.enable_chunked_prefill:
            sizes = [size for size in sizes if not size]  # a smaller step would cut a prompt
        most_decode_tokens = max(demand.budget.decode_tokens for demand in demands)
        smaller = [size for size in sizes if prompts and size < buckets[-1] and not 0 < size <= most_decode_tokens]
        plain, *others = choices(self._prices, demands, [buckets[-1], *smaller])
        whole = (choice for choice in others if choice.covers(plain))
        unheld = max([plain, *whole], key=self._worth.rate)
        if not self._hold:
            return unheld, unheld
        now = self.clock()
        queued = [request_id for demand in demands for request_id in demand.queued]
        self._hold.advance([*(prompt.id for prompt in prompts), *queued], real_seconds=now - self._last_scheduled)
        self._last_scheduled = now
        decodes = sum(demand.budget.decode_tokens for demand in demands) // self._deployment.decode_tokens
        if prompts and self._ranks[0].is_by_priority:
            decodes = self._decodes_to_wait_for(min(prompts))
        return self._hold.choose([plain, *others], prompts, unheld=unheld, decodes=decodes), unheld

    def _decodes_to_wait_for(self, prompt: Prompt) -> int:
        """No prompt is held for the sake of requests of lower priority."""
        priority, _ = prompt.turn
        running = (request for rank in self._ranks for request in rank.running)
        return sum(not request.is_prefill_chunk and request.priority <= priority for request in running)

    def _plan(self, choice: Choice, demands: Sequence[Demand], throttle_prefills: bool) -> RankSchedules:
        """An owner comes last, when it is known how much room the rest of its group has left."""
        budgets = [demand.budget.within(choice.step_tokens) for demand in demands]
        plans = {}
        for rank in sorted(range(len(self._ranks)), key=choice.splits.__contains__):
            budget = budgets[rank]
            if prompt := choice.splits.get(rank):
                others = (budgets[other] for other in self._deployment.group_of(rank) if other != rank)
                lent_tokens = sum(other.room(prompt.context) for other in others)
                budget = replace(budget, split_id=prompt.id, lent_tokens=lent_tokens)
            plans[rank] = self._ranks[rank].plan(budget, throttle_prefills=throttle_prefills)
        schedules = RankSchedules.of([plans[rank] for rank in sorted(plans)])
        tokens = [schedule.total_num_scheduled_tokens for schedule in schedules.ranks]
        for owner, prompt in choice.splits.items():
            if tokens[owner] > budgets[owner].step_tokens or self._is_as_chosen(schedules, choice, prompt):
                schedules.slices |= self._slice(prompt.id, schedules.num_scheduled_tokens[prompt.id], owner, tokens)
        schedules.bucket = self._deployment.bucket_for(max(tokens), split=bool(schedules.slices))
        return schedules

    @staticmethod
    def _is_as_chosen(schedules: RankSchedules, choice: Choice, prompt: Prompt) -> bool:
        """A prompt may have found no pages, or a longer prefix than was expected."""
        return schedules.num_scheduled_tokens.get(prompt.id) == choice.chunks[prompt]

    def _slice(self, request_id: str, chunk: int, owner: int, tokens: list[int]) -> dict[str, list[int]]:
        """Spread the chunk over its owner's group in `tokens`, which is by rank."""
        group = self._deployment.group_of(owner)
        tokens[owner] -= chunk
        slices = slice_tokens(chunk, [tokens[rank] for rank in group], owner=group.index(owner))
        for rank, added in zip(group, slices, strict=True):
            tokens[rank] += added
        return {request_id: slices} if slices[group.index(owner)] < chunk else {}
