"""The price of a step: its kernels' bounds, its matrices and its collectives, one after another. It is no timing.

Every layer ends in a collective, so each kernel costs what it does on the rank that has the most for it to do.
"""

import bisect
import functools
import math
from dataclasses import replace

from vllm_ironwood.costs.attention import TILE_TOKENS
from vllm_ironwood.costs.dispatch import Exchange, exchange_of
from vllm_ironwood.costs.kernel_prices import AttentionPrices, ExpertPrices, GatedDeltaPrices
from vllm_ironwood.costs.link_prices import LinkPrices
from vllm_ironwood.costs.load import Chunk, RankLoad, StepLoad
from vllm_ironwood.costs.split_prices import shared_keys, split_work
from vllm_ironwood.costs.work import Work, added_up
from vllm_ironwood.costs.xla_prices import LOGIT_PASSES, adapter_work, dense_work, head_work, layer_weights
from vllm_ironwood.specs import DRAFT, Deployment

__all__ = ["Chunk", "Prices", "RankLoad", "StepLoad"]

SLOWEST_STEP = 4  # in decode steps: how long a prefill may hold up the requests that decode beside it

type Kernel = AttentionPrices | GatedDeltaPrices | ExpertPrices
type Call = tuple[int, Kernel, tuple]  # how many times a step runs a kernel, and the arguments of its price


class Prices:
    def __init__(self, deployment: Deployment, links: LinkPrices) -> None:
        has_experts = deployment.model.experts is not None
        self.deployment = deployment
        self.links = links
        self.attention = AttentionPrices.of(deployment)
        self.gated_delta = GatedDeltaPrices.of(deployment)
        self.experts = ExpertPrices.of(deployment) if has_experts else None
        self.draft_experts = ExpertPrices.of(deployment, under=DRAFT) if has_experts and deployment.drafts else None
        # The scheduler asks many times a step, and these take few distinct arguments.
        self._bucket_work = functools.cache(self._price_bucket)
        self._other_seconds = functools.cache(lambda bucket, keys: added_up(self._other_work(bucket, keys)))
        self._all_to_all = functools.cache(self._find_all_to_all)
        undrafted = Prices(replace(deployment, drafts=0), links) if deployment.drafts else self
        self._most_tokens = functools.cache(undrafted._find_most_tokens)

    @classmethod
    def of(cls, deployment: Deployment, *, measured_links: bool = False) -> "Prices":
        """With `measured_links`, collectives take the times that others measured on Ironwood."""
        return cls(deployment, LinkPrices(deployment, measured=measured_links))

    def seconds(self, step: StepLoad) -> float:
        calls, split_keys = self._kernel_calls(step)
        seconds = self._other_seconds(step.bucket, split_keys)
        for times, kernel, arguments in calls:
            seconds += times * kernel.seconds(*arguments)
        return seconds

    def work(self, step: StepLoad) -> Work:
        """The same seconds, by resource."""
        calls, split_keys = self._kernel_calls(step)
        work = self._other_work(step.bucket, split_keys)
        for times, kernel, arguments in calls:
            work += times * kernel.work(*arguments)
        return work

    def most_prefill_tokens(self, context: int, *, step_tokens: int | None = None) -> int:
        """The largest chunk that keeps a step within `SLOWEST_STEP` of the decode step that its request will join.

        Only length is a reason to shorten a chunk, and less than a tile would cost as much as a whole one. Both steps
        are priced without drafts. `step_tokens` is the most that any rank has, if that is less than usual.
        """
        return self._most_tokens(-(-context // TILE_TOKENS) * TILE_TOKENS, step_tokens)

    def full_decode_seconds(self, context: int) -> float:
        """With `max_num_seqs` requests running, and `context` keys to read in all."""
        deployment = self.deployment
        seqs = self._most_decodes
        bucket = deployment.bucket_for(seqs * deployment.decode_tokens)
        return self.seconds(StepLoad(bucket, [RankLoad(seqs, context), *[RankLoad(seqs)] * (deployment.ranks - 1)]))

    def full_prefill_seconds(self, tokens: int, context: int, *, step_tokens: int | None = None) -> float:
        """Beside `max_num_seqs` requests, while any other ranks fill the step with new prompts.

        The chunk shares its first tile with the last decodes, and they count among its `tokens`.
        """
        deployment = self.deployment
        seqs = self._most_decodes
        start = seqs * deployment.decode_tokens
        step_tokens = step_tokens or deployment.max_tokens
        room = max(step_tokens - start, 1)
        own_tokens = min(tokens - start % TILE_TOKENS, room)
        own = RankLoad(seqs, chunks=[Chunk(own_tokens, context)] if own_tokens > 0 else ())
        others = [RankLoad(seqs, chunks=[Chunk(room, 0)])] * (deployment.ranks - 1)
        bucket = deployment.padded(step_tokens) if others else deployment.bucket_for(start + max(own_tokens, 0))
        return self.seconds(StepLoad(bucket, [own, *others]))

    @property
    def _most_decodes(self) -> int:
        """Of a rank, with room left for a token of a prompt."""
        return min(self.deployment.max_num_seqs, (self.deployment.max_tokens - 1) // self.deployment.decode_tokens)

    def _find_most_tokens(self, context: int, step_tokens: int | None) -> int:
        most = self.deployment.max_tokens
        decode = self.full_decode_seconds(context)
        if self.full_prefill_seconds(most, context) - self.full_prefill_seconds(most, 0) <= decode:
            return most
        # Where a full bucket alone takes longer than that, attention still gets a decode step's time.
        limit = max(SLOWEST_STEP * decode, self.full_prefill_seconds(0, context) + decode)
        sizes = [*range(TILE_TOKENS, most, TILE_TOKENS), most]
        seconds = functools.partial(self.full_prefill_seconds, context=context, step_tokens=step_tokens)
        fitting = bisect.bisect_right(sizes, limit, key=seconds)
        return sizes[max(fitting - 1, 0)]

    def _kernel_calls(self, step: StepLoad) -> tuple[list[Call], int]:
        """Each kernel on its busiest rank; and the keys that a group shares, if a chunk is split."""
        deployment = self.deployment
        bucket = step.bucket
        decode_tokens = deployment.decode_tokens
        tokens = seqs = split_end = 0.0
        most_attention = most_delta = most_keys = -1.0
        for decodes, keys, chunks, part in step.ranks:
            attended = scanned = chunks
            if part:
                attended = (*chunks, part)
                scanned = (*chunks, part, part)  # once for its effect on a state, and once from its true state
                split_end = max(split_end, part.context + part.tokens)
            if (seconds := self.attention.seconds(decodes, keys, attended, decode_tokens, bucket)) > most_attention:
                most_attention = seconds
                attention = decodes, keys, attended, decode_tokens, bucket
            if (seconds := self.gated_delta.seconds(decodes, scanned)) > most_delta:
                most_delta = seconds
                delta = decodes, scanned
            if keys > most_keys:
                most_keys = keys
                draft_attention = decodes, keys, (), 1, bucket
            seqs += decodes + len(chunks)
            tokens += decodes * decode_tokens
            for chunk in attended:
                tokens += chunk.tokens
        calls: list[Call] = [
            (deployment.model.attention_layers, self.attention, attention),
            (deployment.recurrent.layers, self.gated_delta, delta),
        ]
        if self.experts:
            calls.append((deployment.model.layers, self.experts, (tokens, self._expert_tokens(tokens, bucket))))
        if deployment.drafts:
            calls.append((deployment.drafts, self.attention, draft_attention))
        if self.draft_experts:
            given = self._expert_tokens(seqs, deployment.padded(deployment.max_num_seqs))
            calls.append((deployment.drafts, self.draft_experts, (seqs, given)))
        return calls, shared_keys(split_end)

    def _expert_tokens(self, tokens: float, bucket: int) -> int:
        """What a device's expert kernel is given: every rank's bucket, or the batches that an all-to-all fills."""
        assert self.experts
        gathered = self.deployment.ranks * bucket
        if not (exchange := self._all_to_all(bucket)):
            return gathered
        batch = min(gathered, self.experts.batch_tokens)
        return max(math.ceil(tokens * exchange.picked_fraction / batch), 1) * batch

    def _find_all_to_all(self, bucket: int) -> Exchange | None:
        exchange = exchange_of(self.deployment, bucket)
        return exchange if exchange and exchange.prefers_all_to_all else None

    def _other_work(self, bucket: int, split_keys: int) -> Work:
        """All but the three kernels."""
        work = self._bucket_work(bucket)
        return work + split_work(self.deployment, self.links, bucket=bucket, keys=split_keys) if split_keys else work

    def _price_bucket(self, bucket: int) -> Work:
        deployment = self.deployment
        work = dense_work(deployment, layer_weights(deployment), bucket=bucket)
        work += adapter_work(deployment, bucket=bucket)
        work += deployment.model.layers * self.links.layer(bucket)
        work += deployment.decode_tokens * head_work(deployment, logit_passes=LOGIT_PASSES)
        if not deployment.drafts:
            return work
        # The draft head stores keys and values for the whole bucket, and then decodes a token of each request.
        weights = [weight for weight in deployment.weights if weight.path.startswith(DRAFT)]
        storing = [weight for weight in weights if weight.path.endswith((".merge", ".key", ".value"))]
        draft_bucket = deployment.padded(deployment.max_num_seqs)
        draft = dense_work(deployment, weights, bucket=draft_bucket)
        draft += self.links.layer(draft_bucket)
        draft += head_work(deployment, logit_passes=1)
        return work + dense_work(deployment, storing, bucket=bucket) + deployment.drafts * draft
