"""The sequences that one rank has in a trial's step."""

from dataclasses import dataclass, replace

import numpy as np

from vllm_ironwood.costs.experts import micro_batch_tokens
from vllm_ironwood.kernels import RaggedBatch
from vllm_ironwood.specs import Deployment, round_up
from vllm_ironwood.specs.deployment import SMALLEST_BUCKET

LONG_CONTEXT = 8192


@dataclass(frozen=True)
class Workload:
    """Decodes come first. Sequence i has request index i + 1, so that a kernel which confuses the two fails."""

    name: str
    bucket: int
    padded_seqs: int  # real sequences and padding ones
    decodes: int
    contexts: tuple[int, ...]
    lengths: tuple[int, ...]
    decode_tokens: int = 1

    @classmethod
    def decode(cls, deployment: Deployment) -> "Workload":
        seqs = deployment.max_num_seqs
        bucket = round_up(seqs, SMALLEST_BUCKET)
        return cls("decode", bucket, seqs, decodes=seqs, contexts=(LONG_CONTEXT - 1,) * seqs, lengths=(1,) * seqs)

    @classmethod
    def prefill(cls, deployment: Deployment) -> "Workload":
        bucket = deployment.token_buckets[-1]
        return cls("prefill", bucket, deployment.max_num_seqs, 0, contexts=(LONG_CONTEXT - bucket,), lengths=(bucket,))

    @classmethod
    def mixed(cls, deployment: Deployment, *, bucket: int | None = None, context: int = LONG_CONTEXT) -> "Workload":
        """Sequences that start and end inside tiles, chunks and pages, and then padding.

        With the default `context`, the decodes take each size of step that attention has, and one takes two blocks.
        """
        bucket = bucket or deployment.token_buckets[-1]
        page = deployment.paged.page_tokens
        decodes = (*(context * eighths // 8 + 5 for eighths in (8, 5, 3, 1)), 1, page - 1, page)
        left = bucket - bucket // 8 - len(decodes) - 1
        drafts = min(deployment.drafts, left - 3)  # for the sequence that they take into another page
        left -= drafts
        return cls(
            "mixed",
            bucket,
            padded_seqs=max(deployment.max_num_seqs, len(decodes) + 3),
            decodes=len(decodes),
            contexts=(*decodes, 0, page - 2, context // 3),
            lengths=(*(1 + drafts * (keys == page - 1) for keys in decodes), left // 3, left - left // 3, 1),
            decode_tokens=deployment.decode_tokens,
        )

    @property
    def num_seqs(self) -> int:
        return len(self.lengths)

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    def micro_batch(self, deployment: Deployment) -> tuple[int, int]:
        """The real tokens, and all tokens, that a device sends to the experts at a time."""
        own_tokens = -(-self.bucket // deployment.layout.tp)
        size = micro_batch_tokens(deployment.chip, own_tokens=own_tokens, devices=deployment.devices)
        return self.tokens * size // self.bucket, size

    def per_seq(self, values: np.ndarray | tuple[int, ...]) -> np.ndarray:
        """An entry for each sequence. Padding ones get 0, as in serving: a wild index could halt a real device."""
        return np.pad(np.array(values, np.int32), (0, self.padded_seqs - self.num_seqs))

    def batch(self) -> RaggedBatch:
        arrays: tuple = (
            np.cumsum([0, *self.per_seq(self.lengths)], dtype=np.int32),
            self.per_seq(self.contexts),
            self.per_seq(1 + np.arange(self.num_seqs)),
            np.int32(self.decodes),
            np.int32(self.num_seqs),
        )
        return replace(RaggedBatch(*arrays), decode_tokens=self.decode_tokens)
