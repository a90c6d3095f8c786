"""The sampling parameters that are one number per request. They travel in every step's batch."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from vllm_ironwood.runner.plan import Sampling

INT32_MAX = 2**31 - 1
# Beyond these float32 would give zero or infinity, and the choice of token has long stopped changing.
SMALLEST = 1e-30
LARGEST = 1e30


class SamplingMetadata(NamedTuple):
    """Each is a column [seqs, 1]: first the float32 ones, then the int32 ones."""

    temperature: Array
    top_p: Array
    min_p: Array
    repetition_penalty: Array
    frequency_penalty: Array
    presence_penalty: Array
    top_k: Array  # 0 for no limit
    seed_high: Array
    seed_low: Array
    min_length: Array  # the first position at which a stop token may come
    has_processors: Array
    has_grammar: Array

    @classmethod
    def view(cls, packed: Array) -> "SamplingMetadata":
        """packed: i32[METADATA_FIELDS, seqs], a column from `pack_metadata` for each request."""
        floats, integers = jnp.split(packed[:, :, None], [cls._fields.index("top_k")])
        return cls(*floats.view(jnp.float32), *integers)


METADATA_FIELDS = len(SamplingMetadata._fields)


def pack_metadata(sampling: Sampling, prompt_length: int) -> np.ndarray:
    floats = (
        sampling.temperature,
        max(sampling.top_p, SMALLEST),
        sampling.min_p,
        np.clip(sampling.repetition_penalty, SMALLEST, LARGEST),
        sampling.frequency_penalty,
        sampling.presence_penalty,
    )
    integers = (
        min(max(sampling.top_k, 0), INT32_MAX),
        *divmod(sampling.seed % 2**64, 2**32),
        min(prompt_length + sampling.min_tokens, INT32_MAX),
        sampling.has_processors,
        sampling.has_grammar,
    )
    return np.concatenate([np.array(floats, np.float32).view(np.int32), np.array(integers, np.uint32).view(np.int32)])
