"""What a Pallas kernel is built for: the one argument that it takes beyond its reference's."""

from dataclasses import dataclass

from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.specs import TPU7X, Chip


@dataclass(frozen=True)
class Target:
    chip: Chip = TPU7X  # tiles are picked for it, in the interpreter too
    interpret: pltpu.InterpretParams | bool = False


IRONWOOD = Target()
INTERPRETER = Target(interpret=pltpu.InterpretParams())  # runs the same kernels on a CPU
