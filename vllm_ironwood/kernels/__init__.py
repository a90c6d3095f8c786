"""Ironwood kernels for any JAX engine. They import only JAX; docs/kernels/api.md is the guide.

Each operation has a folder, where `reference.py` defines it in plain JAX and `pallas.py` is the TPU kernel. As
attributes of this package, `gated_delta` and `reduce_scatter` are the functions, and hide the folders of those names.
"""

from vllm_ironwood.kernels.attention.cache import PagedCache
from vllm_ironwood.kernels.attention.pallas import paged_attention
from vllm_ironwood.kernels.expert_parallel import run_experts
from vllm_ironwood.kernels.experts.weights import ExpertWeights
from vllm_ironwood.kernels.gated_delta.cache import NULL_STATE_SLOT, RecurrentCache, StateSlots
from vllm_ironwood.kernels.gated_delta.pallas import gated_delta
from vllm_ironwood.kernels.matrix import Matrix
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.kernels.reduce_scatter.pallas import reduce_scatter
from vllm_ironwood.kernels.select import Kernels, select_kernels
from vllm_ironwood.kernels.target import INTERPRETER, Target
from vllm_ironwood.specs import PagedLayout, RecurrentLayout

__all__ = ["gated_delta", "paged_attention", "reduce_scatter", "run_experts"]
__all__ += ["ExpertWeights", "Matrix", "RaggedBatch"]
__all__ += ["NULL_STATE_SLOT", "PagedCache", "PagedLayout", "RecurrentCache", "RecurrentLayout", "StateSlots"]
__all__ += ["INTERPRETER", "Kernels", "Target", "select_kernels"]
