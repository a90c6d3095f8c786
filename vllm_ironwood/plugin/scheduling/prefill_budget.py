"""What one rank may prefill in a step while requests decode. Ranks step together, so it holds up all of them."""

from dataclasses import dataclass

from vllm_ironwood.costs.attention import TILE_TOKENS
from vllm_ironwood.costs.step import StepSeconds


@dataclass
class PrefillBudget:
    seconds: StepSeconds
    decode_tokens: int  # of this rank, which get their room even if vLLM comes to them last
    long_prefill_threshold: int  # or 0
    granted_tokens: int = 0
    time_left: float = 1.0  # as a fraction

    def grant(self, tokens: int, *, context: int) -> int:
        step_tokens = self.seconds.deployment.max_tokens
        most = self.seconds.most_prefill_tokens(context)
        wasted = 0
        if most < step_tokens:
            # A long chunk costs every tile that it touches, and in the step the decodes come before it.
            wasted = self.decode_tokens % TILE_TOKENS
            if self.long_prefill_threshold:  # it is meant to leave part of the step to others
                tokens = min(tokens, max(most * self.long_prefill_threshold // step_tokens, TILE_TOKENS) - wasted)
        room = step_tokens - self.decode_tokens - self.granted_tokens
        tokens = max(min(tokens, room, round(self.time_left * most) - wasted), 0)
        self.granted_tokens += tokens
        self.time_left -= (tokens + wasted) / most
        return tokens
