"""One device's experts, stacked over layers."""

from dataclasses import dataclass

import jax

from vllm_ironwood.kernels.matrix import Matrix


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertWeights:
    """All three matrices have the same one of the forms of a `Matrix`."""

    gate: Matrix  # [layers, local_experts, hidden, width]
    up: Matrix  # [layers, local_experts, hidden, width]
    down: Matrix  # [layers, local_experts, width, hidden]

    @property
    def local_experts(self) -> int:
        return self.gate.values.shape[1]

    def check(self) -> None:
        shapes = [(*matrix.values.shape[:-2], *matrix.sides) for matrix in (self.gate, self.up, self.down)]
        gate, up, down = shapes
        if len(gate) != 4 or up != gate or down != (*gate[:2], gate[3], gate[2]):
            raise ValueError(
                f"`weights` has the shapes {shapes}; pass gate and up as [layers, local_experts, hidden, width], "
                "and down as [layers, local_experts, width, hidden]."
            )
