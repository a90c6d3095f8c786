"""Projects a steady load: a number of like requests run, and each that ends is replaced. It is arithmetic alone.

Ranks step together, so a step in which any of them reads a prompt is a long one for all.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from vllm_ironwood.costs.attention import TILE_TOKENS
from vllm_ironwood.costs.prices import Chunk, Prices, RankLoad, StepLoad
from vllm_ironwood.costs.work import Work
from vllm_ironwood.specs import Deployment

Pace = Callable[[Work], float]  # how long a step takes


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

    @classmethod
    def of(cls, deployment: Deployment, load: Load, *, running: int) -> "Service":
        ranks = min(deployment.ranks, running)
        prices = Prices.of(deployment)
        fresh = max(load.input_tokens * (1 - load.cache_hit_rate), 1)
        neighbours = (running - 1) // ranks  # the other requests on a prompt's rank
        start = neighbours * deployment.decode_tokens
        most = prices.most_prefill_tokens(round(load.input_tokens - fresh / 2))
        if most < deployment.max_tokens:
            most -= start % TILE_TOKENS  # a shortened chunk ends with a tile
        most = min(most, max(deployment.max_tokens - start, deployment.decode_tokens))
        # Real lengths vary, and a prompt's last chunk shares its step with the next prompt, so this is not rounded.
        chunks = max(fresh / most, 1)
        decode_steps = (load.output_tokens - 1) / load.acceptance_length
        # If a rank's prompts are more than its steps can take, they queue.
        life_steps = max(chunks + decode_steps, running / ranks * fresh / most)
        chunks_per_step = running / ranks * chunks / life_steps  # on each rank
        rank_prefills = min(chunks_per_step, 1)
        decoding = max(running * decode_steps / life_steps, 1)
        prompts = max(round(chunks_per_step), 1)  # short ones share a step
        chunk = Chunk(
            tokens=fresh / chunks * max(chunks_per_step, 1) / prompts,
            context=load.input_tokens - (fresh + fresh / chunks) / 2,
        )
        prefiller = RankLoad(neighbours, chunks=[chunk] * prompts)
        prefilling = ranks * rank_prefills / (1 - (1 - rank_prefills) ** ranks)  # given that one is
        beside = min(decoding, running - 1)  # the request that prefills does not also decode
        return cls(
            load,
            running,
            decode=prices.work(_step(deployment, load, decoding=decoding)),
            prefill=prices.work(_step(deployment, load, decoding=beside, prefiller=prefiller, prefilling=prefilling)),
            prefill_steps=life_steps - decode_steps,
            decode_steps=decode_steps,
            held_up_fraction=1 - (1 - min(chunks_per_step * (running - 1) / running, 1)) ** ranks,
        )

    def decode_step_seconds(self, pace: Pace) -> float:
        return pace(self.decode) + self.held_up_fraction * (pace(self.prefill) - pace(self.decode))

    def request_seconds(self, pace: Pace) -> float:
        """While it runs."""
        return self.prefill_steps * pace(self.prefill) + self.decode_steps * self.decode_step_seconds(pace)

    def first_token_seconds(self, pace: Pace) -> float:
        waiting = (self.load.concurrency / self.running - 1) * self.request_seconds(pace)
        return waiting + self.prefill_steps * pace(self.prefill)

    def tokens_per_second(self, pace: Pace) -> float:
        """Input and output together, as benchmarks count them: cached tokens too."""
        return self.running * self.load.tokens / self.request_seconds(pace)

    def tokens_per_second_per_user(self, pace: Pace) -> float:
        return self.load.acceptance_length / self.decode_step_seconds(pace)


def _step(
    deployment: Deployment, load: Load, *, decoding: float, prefiller: RankLoad | None = None, prefilling: float = 0
) -> StepLoad:
    """`decoding` requests in all, and `prefilling` ranks like `prefiller`. Both are means, so neither is whole."""
    mean_keys = load.input_tokens + load.output_tokens // 2
    most_seqs = math.ceil(decoding / deployment.ranks)
    ranks = []
    for rank in range(deployment.ranks):
        seqs = min(most_seqs, decoding)
        chunks = []
        if prefiller and rank < prefilling:
            seqs = min(seqs, prefiller.decodes)
            fraction = min(prefilling - rank, 1)
            chunks = [Chunk(fraction * tokens, context) for tokens, context in prefiller.chunks]
        ranks.append(RankLoad(seqs, seqs * mean_keys, chunks))
        decoding -= seqs
    tokens = max(one.decodes * deployment.decode_tokens + sum(chunk.tokens for chunk in one.chunks) for one in ranks)
    return StepLoad(deployment.bucket_for(min(tokens, deployment.max_tokens)), ranks)
