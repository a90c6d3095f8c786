"""What every layer knows of the step, on one device."""

from dataclasses import dataclass
from functools import partial

from jax import Array

from vllm_ironwood.kernels import Kernels, Matrix, RaggedBatch
from vllm_ironwood.model.lora import with_update
from vllm_ironwood.model.rotary import Rotation
from vllm_ironwood.specs import ModelSpec


@dataclass(frozen=True)
class Step:
    model: ModelSpec
    kernels: Kernels
    batch: RaggedBatch
    page_table: Array  # i32[max_num_seqs, columns]
    rotation: Rotation
    tokens: int  # the rank's, with the padding

    @classmethod
    def of(cls, model: ModelSpec, kernels: Kernels, batch: RaggedBatch, page_table: Array, *, shifts: Array) -> "Step":
        """shifts: i32[3, tokens], from a token's index to its time, height and width. Plain text has zeros."""
        tokens = shifts.shape[1]
        rotation = Rotation.at(batch.token_positions(tokens) + shifts, model.attention)
        return cls(model, kernels, batch, page_table, rotation, tokens)

    def project(self, matrix: Matrix, x: Array, *, layer: Array) -> Array:
        return with_update(partial(self.kernels.project, x=x, layer=layer), matrix, x, layer=layer)
