"""What the ranks have to do in a step, in the terms in which it is priced."""

from collections.abc import Sequence
from typing import NamedTuple


class Chunk(NamedTuple):
    """Consecutive tokens of a prompt."""

    tokens: float
    context: float  # the tokens before it


class RankLoad(NamedTuple):
    decodes: float = 0  # sequences, each of `deployment.decode_tokens` tokens
    keys: float = 0  # their contexts, added up
    chunks: Sequence[Chunk] = ()
    slice: Chunk | None = None  # its part of a chunk that is split over ranks


class StepLoad(NamedTuple):
    bucket: int
    ranks: Sequence[RankLoad]  # one for each rank
