"""Projects a steady load: a number of like requests run, and each that ends is replaced. It is arithmetic alone.

Ranks step together, so a step in which any of them reads a prompt is a long one for all.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from vllm_ironwood.costs.attention import visible_pairs
from vllm_ironwood.costs.memory import expert_bytes
from vllm_ironwood.costs.step import StepSeconds, decode_step_bytes, matrix_seconds, token_link_bytes
from vllm_ironwood.specs import Deployment

# A decode's time over such pages, as a multiple of the time to read them, in the compiler's schedules for the 397B.
UNPACKING = {
    "turboquant_k8v4": 1.03,
    "turboquant_4bit_nc": 1.43,
    "turboquant_k3v4_nc": 1.86,
    "turboquant_3bit_nc": 2.37,
    "turboquant_3bit_qjl": 2.93,
    "turboquant_2p5bit": 2.56,
}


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
class Work:
    """One step's seconds on the busiest device, for each resource at its peak rate."""

    hbm: dict[str, float]  # by what is read, with any wait to unpack it
    matrix: float
    links: float

    @property
    def by_resource(self) -> dict[str, float]:
        return {"HBM": sum(self.hbm.values()), "matrix units": self.matrix, "links": self.links}

    @property
    def bound_by(self) -> str:
        resource = max(self.by_resource, key=self.by_resource.__getitem__)
        return f"HBM: {max(self.hbm, key=self.hbm.__getitem__)}" if resource == "HBM" else resource


Pace = Callable[[Work], float]  # how long a step takes


def overlapped(work: Work) -> float:
    return max(work.by_resource.values())


def added_up(work: Work) -> float:
    return sum(work.by_resource.values())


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
        seconds = StepSeconds.of(deployment)
        fresh = max(load.input_tokens * (1 - load.cache_hit_rate), 1)
        room = max(deployment.max_tokens - (running - 1) // ranks * deployment.decode_tokens, deployment.decode_tokens)
        most = min(seconds.most_prefill_tokens(round(load.input_tokens - fresh / 2)), room)
        # Real lengths vary, and a prompt's last chunk shares its step with the next prompt, so this is not rounded.
        chunks = max(fresh / most, 1)
        decode_steps = (load.output_tokens - 1) / load.acceptance_length
        # If a rank's prompts are more than its steps can take, they queue.
        life_steps = max(chunks + decode_steps, running / ranks * fresh / most)
        chunks_per_step = running / ranks * chunks / life_steps  # on each rank
        rank_prefills = min(chunks_per_step, 1)
        decoding = max(running * decode_steps / life_steps, 1)
        return cls(
            load,
            running,
            decode=_work(seconds, load, decoding=decoding),
            prefill=_work(
                seconds,
                load,
                decoding=decoding,
                chunk=fresh / chunks * max(chunks_per_step, 1),
                context=load.input_tokens - (fresh + fresh / chunks) / 2,
                prefilling=ranks * rank_prefills / (1 - (1 - rank_prefills) ** ranks),  # given that one is
            ),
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


def _work(
    seconds: StepSeconds, load: Load, *, decoding: float, chunk: float = 0, context: float = 0, prefilling: float = 0
) -> Work:
    """`decoding` requests in all; and on each of `prefilling` ranks, `chunk` tokens of prompts after `context`."""
    deployment = seconds.deployment
    seqs = math.ceil(decoding / deployment.ranks)
    keys = load.input_tokens + load.output_tokens // 2
    own_tokens = min(seqs * deployment.decode_tokens + chunk, deployment.max_tokens)
    bucket = next(bucket for bucket in deployment.token_buckets if bucket >= own_tokens)
    tokens = decoding * deployment.decode_tokens + prefilling * chunk

    moved = decode_step_bytes(deployment, requests=seqs * deployment.ranks, context=keys)
    moved["experts"] = decode_step_bytes(replace(deployment, drafts=0), requests=round(tokens), context=0)["experts"]
    hbm = {name: size / deployment.chip.hbm_bytes_per_second for name, size in moved.items()}
    hbm["pages"] = hbm["pages"] * UNPACKING.get(deployment.paged.dtype, 1) + context * seconds.per_key
    dense, dense_stall = matrix_seconds(deployment, of_experts=False)
    matrix = bucket * dense
    hbm["other weights"] += dense_stall
    if experts := deployment.model.experts:
        routed, routed_stall = matrix_seconds(deployment, of_experts=True)
        matrix += tokens * experts.top_k / experts.count * routed
        hbm["experts"] += moved["experts"] / expert_bytes(deployment) * routed_stall
    pairs = seqs * deployment.decode_tokens * keys + visible_pairs(round(context), round(chunk))
    links = bucket * token_link_bytes(deployment) / deployment.chip.link_bytes_per_second
    return Work(hbm, matrix=matrix + pairs * seconds.per_pair, links=links)
