"""What one rank may prefill in a step. Ranks step together, so a long chunk holds up the decodes on all of them."""

from dataclasses import dataclass

from vllm_ironwood.costs.attention import TILE_TOKENS
from vllm_ironwood.costs.prices import Prices


@dataclass(slots=True)
class PrefillBudget:
    prices: Prices
    step_tokens: int  # the most that the rank may have
    decode_tokens: int  # of this rank, which get their room even if vLLM comes to them last
    spares_decodes: bool  # whether any rank has some, so that a chunk's time is limited too
    long_prefill_threshold: int = 0
    split_id: str | None = None  # the request that may also use
    lent_tokens: int = 0  # this much room on other ranks
    granted_tokens: int = 0  # on this rank
    time_left: float = 1.0  # as a fraction

    def within(self, step_tokens: int) -> "PrefillBudget":
        """A fresh one, for a step that is no larger than that."""
        step_tokens = min(step_tokens, self.step_tokens)
        return PrefillBudget(
            self.prices, step_tokens, self.decode_tokens, self.spares_decodes, self.long_prefill_threshold
        )

    def grant(self, request_id: str, tokens: int, *, context: int) -> int:
        if request_id != self.split_id:
            return self._grant_here(tokens, context)
        lent = min(max(tokens - 1, 0), self.lent_tokens)
        here = self._grant_here(tokens - lent, context)
        return here + lent if here else 0

    def room(self, context: int) -> int:
        """For one more chunk, or for a slice of another rank's."""
        most, wasted = self._most_and_wasted(context)
        tokens = self.step_tokens - self.decode_tokens - self.granted_tokens
        return max(min(tokens, round(self.time_left * most) - wasted), 0)

    def _grant_here(self, tokens: int, context: int) -> int:
        most, wasted = self._most_and_wasted(context)
        full = self.prices.deployment.max_tokens
        if most < full and self.long_prefill_threshold:  # it is meant to leave part of the step to others
            tokens = min(tokens, max(most * self.long_prefill_threshold // full, TILE_TOKENS) - wasted)
        tokens = min(tokens, self.room(context))
        self.granted_tokens += tokens
        self.time_left -= (tokens + wasted) / most
        return tokens

    def _most_and_wasted(self, context: int) -> tuple[int, int]:
        """A long chunk costs every tile that it touches, and in the step the decodes come before it."""
        full = self.prices.deployment.max_tokens
        most = self.prices.most_prefill_tokens(context, step_tokens=self.step_tokens) if self.spares_decodes else full
        return most, self.decode_tokens % TILE_TOKENS if most < full else 0
