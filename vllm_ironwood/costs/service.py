"""Projects a steady load: a number of like requests run, and each that ends is replaced. It is arithmetic alone.

Ranks step together, so a step in which any of them reads a prompt is a long one for all. The prefill hold makes such
steps fewer and fuller, and so does splitting a prompt over ranks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from vllm_ironwood.costs.attention import TILE_TOKENS
from vllm_ironwood.costs.prices import Chunk, Prices, RankLoad, StepLoad
from vllm_ironwood.costs.work import Work, added_up
from vllm_ironwood.specs import Deployment

Pace = Callable[[Work], float]  # how long a step takes

# Of the prefill hold. A prompt accepts padding once it has lost this fraction of the time that the padding costs all
# decodes together. `python -m benchmarks.serving` shows the trade; --prefill-hold-ttft-weight divides it.
PATIENCE = 0.12
ARRIVAL_SECONDS = 0.4  # over which recent arrivals are counted, to stand for those that waiting could bring


@dataclass(frozen=True)
class Load:
    input_tokens: int
    output_tokens: int
    concurrency: int
    cache_hit_rate: float = 0
    acceptance_length: float = 1  # the tokens that a request gains in a decode step

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True)
class Service:
    """The steps in a request's life."""

    load: Load
    running: int  # the rest of the load waits in the queue
    decode: Work
    prefill: Work
    prefill_steps: float  # until its first token
    decode_steps: float
    held_up_fraction: float  # of its decode steps, in which another request prefills
    hold_steps: float = 0  # in which the others decode while its prompt is held

    @classmethod
    def of(cls, deployment: Deployment, load: Load, *, running: int, holds: bool = True) -> "Service":
        """`holds` is whether the prefill hold is on. Prompts are split if the deployment can, and that is faster."""
        alone = _Prefills.of(Prices.of(deployment), load, running=running)
        whole = alone.held() if holds else alone.service()
        grouped = replace(alone, group=deployment.split_ranks)
        if grouped.group == 1 or round(grouped.chunks_per_step) > 1:  # a group splits only one prompt in a step
            return whole
        split = grouped.held() if holds else grouped.service()
        if not whole.hold_steps:
            return min(whole, split, key=lambda service: service.prompt_seconds(added_up))
        # Prompts are held before it is known whether they will be split, and those that gather may fill a step whole.
        split = replace(split, hold_steps=max(split.hold_steps, whole.hold_steps))
        return min(whole, split, key=lambda service: service.request_seconds(added_up))

    def prompt_seconds(self, pace: Pace) -> float:
        return self.hold_steps * pace(self.decode) + self.prefill_steps * pace(self.prefill)

    def decode_step_seconds(self, pace: Pace) -> float:
        return pace(self.decode) + self.held_up_fraction * (pace(self.prefill) - pace(self.decode))

    def request_seconds(self, pace: Pace) -> float:
        """While it runs."""
        return self.prompt_seconds(pace) + self.decode_steps * self.decode_step_seconds(pace)

    def first_token_seconds(self, pace: Pace) -> float:
        waiting = (self.load.concurrency / self.running - 1) * self.request_seconds(pace)
        return waiting + self.prompt_seconds(pace)

    def tokens_per_second(self, pace: Pace) -> float:
        """Input and output together, as benchmarks count them: cached tokens too."""
        return self.running * self.load.tokens / self.request_seconds(pace)

    def tokens_per_second_per_user(self, pace: Pace) -> float:
        return self.load.acceptance_length / self.decode_step_seconds(pace)


@dataclass(frozen=True)
class _Prefills:
    """How the load's prompts fill steps, if each is spread over `group` ranks. The counts are means, and not whole."""

    prices: Prices
    load: Load
    running: int
    fresh: float  # the tokens of a prompt that are not cached
    most: int  # of them in a step, on one rank
    group: int = 1

    @classmethod
    def of(cls, prices: Prices, load: Load, *, running: int) -> "_Prefills":
        deployment = prices.deployment
        fresh = max(load.input_tokens * (1 - load.cache_hit_rate), 1)
        start = (running - 1) // deployment.ranks * deployment.decode_tokens
        most = prices.most_prefill_tokens(round(load.input_tokens - fresh / 2))
        if most < deployment.max_tokens:
            most -= start % TILE_TOKENS  # a shortened chunk ends with a tile
        most = min(most, max(deployment.max_tokens - start, deployment.decode_tokens))
        return cls(prices, load, running, fresh, most)

    @property
    def groups(self) -> int:
        return min(self.prices.deployment.ranks // self.group, self.running)

    @property
    def chunks(self) -> float:
        """Real lengths vary, and a prompt's last chunk shares its step with the next prompt, so this is not rounded."""
        return max(self.fresh / (self.group * self.most), 1)

    @property
    def decode_steps(self) -> float:
        return (self.load.output_tokens - 1) / self.load.acceptance_length

    @property
    def life_steps(self) -> float:
        """If a group's prompts are more than its steps can take, they queue."""
        return max(self.chunks + self.decode_steps, self.running / self.groups * self.fresh / (self.group * self.most))

    @property
    def chunks_per_step(self) -> float:
        """In each group."""
        return self.running / self.groups * self.chunks / self.life_steps

    @property
    def by_chance(self) -> float:
        """The groups that prefill in a step in which any does, if each starts its prompts when they arrive."""
        busy = min(self.chunks_per_step, 1)
        return self.groups * busy / (1 - (1 - busy) ** self.groups)

    def service(self, *, together: float = 0, hold_steps: float = 0) -> Service:
        """At least `together` groups prefill in the same steps."""
        prefilling = max(together, self.by_chance)
        decoding = max(self.running * self.decode_steps / self.life_steps, 1)
        beside = min(decoding, self.running - 1)  # the request that prefills does not also decode
        others_busy = min(self.chunks_per_step * (self.running - 1) / self.running, 1)
        return Service(
            self.load,
            self.running,
            decode=self.prices.work(self._step(decoding=decoding, prefilling=0)),
            prefill=self.prices.work(self._step(decoding=beside, prefilling=prefilling)),
            prefill_steps=self.life_steps - self.decode_steps,
            decode_steps=self.decode_steps,
            held_up_fraction=(1 - (1 - others_busy) ** self.groups) * self.by_chance / prefilling,
            hold_steps=hold_steps,
        )

    def held(self) -> Service:
        """Prompts gather until each has lost `patience` times its part of the padding. The hold goes by prices."""
        unheld = self.service()
        others = self.running - 1
        arrivals = ARRIVAL_SECONDS * self.running / unheld.request_seconds(added_up)
        chance = min(max(arrivals - 1, 0) / self.prices.deployment.ranks, 1)
        patience = PATIENCE * others * chance
        # What a prompt's steps add to decode steps, and the part of that which is its own when every group has one.
        decode_seconds = added_up(unheld.decode)
        cost_seconds = self.chunks * max(added_up(unheld.prefill) - decode_seconds, 0)
        worth_seconds = cost_seconds / self.groups
        # k prompts that come a gap apart lose (k * k - 1) / 2 gaps in all, and leave cost - k * worth of padding.
        gaps_per_padded_second = patience * others / (self.life_steps * decode_seconds)
        worth_gaps = gaps_per_padded_second * worth_seconds
        gathered = math.sqrt(worth_gaps**2 + 2 * worth_gaps * self.groups + 1) - worth_gaps
        joining = (self.by_chance - 1) / max(self.groups - 1, 1)  # each other group's chance of a prompt meanwhile
        together = gathered + joining * (self.groups - gathered)
        hold_seconds = patience * max(cost_seconds / together - worth_seconds, 0)
        return self.service(together=together, hold_steps=hold_seconds / decode_seconds)

    def _step(self, *, decoding: float, prefilling: float) -> StepLoad:
        """`decoding` requests in all, and `prefilling` groups with chunks."""
        deployment = self.prices.deployment
        mean_keys = self.load.input_tokens + self.load.output_tokens // 2
        most_seqs = math.ceil(decoding / deployment.ranks)
        neighbours = (self.running - 1) // deployment.ranks  # the other requests on a prompt's rank
        chunk_tokens = self.fresh / self.chunks
        context = self.load.input_tokens - (self.fresh + chunk_tokens) / 2
        rank_tokens = chunk_tokens * max(self.chunks_per_step, 1) / self.group
        prompts = max(round(self.chunks_per_step), 1)  # short ones share a step
        ranks = []
        busiest = 0.0
        for rank in range(deployment.ranks):
            place, member = divmod(rank, self.group)
            tokens = rank_tokens * min(max(prefilling - place, 0), 1)
            seqs = min(most_seqs, decoding, neighbours if tokens and not member else most_seqs)
            one = RankLoad(seqs, seqs * mean_keys)
            if tokens and self.group > 1:
                one = one._replace(slice=Chunk(tokens, context + member * tokens))
            elif tokens:
                one = one._replace(chunks=[Chunk(tokens / prompts, context)] * prompts)
            ranks.append(one)
            busiest = max(busiest, seqs * deployment.decode_tokens + tokens)
            decoding -= seqs
        is_split = prefilling > 0 and self.group > 1
        return StepLoad(deployment.bucket_for(min(busiest, deployment.max_tokens), split=is_split), ranks)
