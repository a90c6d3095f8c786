"""The names of the figures that the scheduler sends to an API server after each step."""

from typing import NamedTuple

NANOSECONDS = "nanoseconds"
BUCKET = "bucket"  # meaningless in a step with no tokens
TOKENS = "tokens"
SPLIT_TOKENS = "split_tokens"
HELD_PROMPTS = "held_prompts"


class RankFigures(NamedTuple):
    """The evictions are counted from the engine's start."""

    requests_running: int
    requests_waiting: int
    pages_used: int
    state_slots_used: int
    evicted_pages: int
    evicted_states: int

    @staticmethod
    def key(name: str, rank: int) -> str:
        return f"{name}/{rank}"
