"""The host's record of encoded images and videos. Their embeddings are rows of a table that extends the vocabulary.

vLLM's encoder cache says which items each rank keeps, and never more than a rank's fraction of the rows.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from vllm_ironwood.runner.plan import MultimodalItem
from vllm_ironwood.specs import Deployment


class EncoderCache:
    def __init__(self, deployment: Deployment) -> None:
        self._first_id = deployment.padded_vocab
        self._is_free = np.ones(deployment.encoder_cache_size, bool)
        self._rows_of: dict[tuple[int, str], np.ndarray] = {}  # by rank and key

    def add(self, rank: int, mm_item: MultimodalItem) -> np.ndarray:
        """Return the rows to write it to."""
        rows = self._rows_of[rank, mm_item.key] = np.flatnonzero(self._is_free)[: len(mm_item.indices)].copy()
        assert len(rows) == len(mm_item.indices), "the schedulers keep more items than there is room for"
        self._is_free[rows] = False
        return rows

    def forget(self, keys: Iterable[tuple[int, str]]) -> None:
        for key in keys:
            self._is_free[self._rows_of.pop(key, [])] = True

    def clear(self) -> None:
        self.forget(list(self._rows_of))

    def fill_in(
        self, token_ids: np.ndarray, mm_items: Sequence[MultimodalItem], *, rank: int, first: int, needed: int
    ) -> None:
        """Put the items' ids in place of their placeholders, among a prompt's tokens from `first` on.

        Past the `needed` tokens is one that only the draft head reads. Its item may have had no room yet.
        """
        for mm_item in mm_items:
            start, sure, end = np.searchsorted(mm_item.indices, [first, first + needed, first + len(token_ids)])
            if start < sure or (start < end and (rank, mm_item.key) in self._rows_of):
                rows = self._rows_of[rank, mm_item.key]
                token_ids[mm_item.indices[start:end] - first] = self._first_id + rows[start:end]


def position_shifts(mm_items: Sequence[MultimodalItem], *, tokens: int, merge: int) -> np.ndarray:
    """Each token's time, height and width, less its index: i32[3, tokens + 1]. The last holds for all that follow.

    A frame's tokens share one time, and the text goes on after the frame's longer side.
    """
    shifts = np.empty((3, tokens + 1), np.int32)
    shift = done = 0
    for mm_item in mm_items:
        frames, rows, columns = mm_item.grid
        coords = np.indices((1, rows // merge, columns // merge)).reshape(3, -1)
        size = coords.shape[1]
        for start in mm_item.indices.reshape(frames, size)[:, 0]:
            shifts[:, done:start] = shift
            shifts[:, start : start + size] = shift + coords - np.arange(size)
            shift += max(rows, columns) // merge - size
            done = start + size
    shifts[:, done:] = shift
    return shifts
