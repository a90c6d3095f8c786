"""What the server's flags fix about sampling."""

from typing import Literal, NamedTuple

LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]

MAX_LOGPROB_TOKEN_IDS = 256  # that are scored at one position, as in vLLM
MAX_MARKER_TOKENS = 256  # of all the markers of thinking together


class ThinkingMarkers(NamedTuple):
    """Token ids."""

    start: tuple[int, ...]
    end: tuple[int, ...]
    forced_end: tuple[int, ...]  # what follows once the budget is spent: `end`, perhaps after a closing phrase
    tool_call: tuple[int, ...] = ()  # it ends the thinking too, if the parser says so
