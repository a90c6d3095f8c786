"""Context-parallel prefill: a chunk of one prompt is split into consecutive slices, one for each rank of a group.

Only attention and the gated delta rule look beyond a token, so only they are replaced. Each replacement calls the usual
kernel for the rank's own sequences, and again for its slice. The pages and the state stay on the prompt's own rank.
"""

from dataclasses import replace
from functools import partial

from vllm_ironwood.kernels import Kernels
from vllm_ironwood.parallel.context import attention, gated_delta
from vllm_ironwood.parallel.context.split import Split


def split_kernels(kernels: Kernels, split: Split) -> Kernels:
    """They take the batch of `Split.with_slice`."""
    return replace(
        kernels,
        gated_delta=partial(gated_delta.gated_delta, kernels, split),
        paged_attention=partial(attention.paged_attention, kernels, split),
        append_pages=partial(attention.append_pages, kernels, split),
    )
