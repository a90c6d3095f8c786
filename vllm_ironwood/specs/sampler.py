"""What the server's flags fix about sampling."""

from dataclasses import dataclass
from typing import Literal

LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]

MAX_LOGPROB_TOKEN_IDS = 256  # that are scored at one position, as in vLLM


@dataclass(frozen=True)
class ThinkingMarkers:
    """Token ids."""

    start: tuple[int, ...]
    end: tuple[int, ...]
    forced_end: tuple[int, ...]  # what follows once the budget is spent: `end`, perhaps after a closing phrase

    @property
    def longest(self) -> int:
        return max(map(len, (self.start, self.end, self.forced_end)))
