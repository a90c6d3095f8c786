"""The stacks of matrices in one device's layers, and what each costs to hold and to multiply by."""

import math
from dataclasses import dataclass

from vllm_ironwood.specs.chip import Chip
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.formats import Form
from vllm_ironwood.specs.quantization import DRAFT
from vllm_ironwood.specs.weight import MatrixSpec, WeightSpec

LOADING_ROWS = 128  # in Ironwood's schedules, a matrix takes as long to enter the matrix unit as this many tokens


@dataclass(frozen=True)
class Stack:
    form: Form
    matrices: int
    inputs: int
    outputs: int

    @property
    def size_bytes(self) -> int:
        return self.matrices * self.form.size_bytes(self.inputs, self.outputs)

    def token_seconds(self, chip: Chip) -> float:
        """To multiply one token by every matrix, at the peak rate."""
        peak = chip.fp8_flops_per_second if self.form.takes_fp8 else chip.bf16_flops_per_second
        return 2 * self.matrices * self.inputs * self.outputs / peak

    def stall_seconds(self, chip: Chip) -> float:
        """How much longer the matrix unit takes to load it than HBM to deliver it. Only 4 bits widened to 16 do."""
        return max(LOADING_ROWS * self.token_seconds(chip) - self.size_bytes / chip.hbm_bytes_per_second, 0)


def layer_weights(deployment: Deployment) -> list[WeightSpec]:
    """Those of all layers, and the final norm."""
    return [weight for weight in deployment.weights if not weight.path.startswith(("vocabulary.", DRAFT, "vision."))]


def dense_stacks(deployment: Deployment) -> list[Stack]:
    return _stacks(deployment, of_experts=False)


def expert_stacks(deployment: Deployment) -> list[Stack]:
    return _stacks(deployment, of_experts=True)


def _stacks(deployment: Deployment, *, of_experts: bool) -> list[Stack]:
    """Nothing is multiplied by the few matrices that have a type of their own."""
    return [
        Stack(deployment.form_of(weight), math.prod(weight.stack), *reversed(weight.sides))
        for weight in layer_weights(deployment)
        if isinstance(weight, MatrixSpec) and not weight.dtype and bool(weight.local_experts) == of_experts
    ]
