"""Seeded inputs, made by NumPy. Whatever a kernel must not read is NaN."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.kernels import Matrix
from vllm_ironwood.kernels.fp4 import MOST_STEPS, matrix_of
from vllm_ironwood.specs import Form, Format

FP8 = ml_dtypes.float8_e4m3fn
FP8_SPREAD = 64  # a standard deviation that uses most of FP8's range, and never leaves it
FP4_SPREAD = 3  # the root mean square of random 4-bit values
STEPS_SPREAD = 24  # and of what random steps scale them by
LAYER = 1  # the last of every stack; the other layer is NaN
PERIOD = 1_000_003  # a prime, so that no tile, page or expert is a copy of another


class Noise:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, dtype: Any, scale: float = 1.0) -> np.ndarray:
        """Large arrays repeat their numbers, since drawing a layer of experts would take longer than all the rest."""
        drawn = scale * self.rng.standard_normal(min(math.prod(shape), PERIOD), np.float32)
        return np.resize(drawn.astype(dtype), shape)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> np.ndarray:
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def tokens(self, workload: Workload, width: int, *, dtype: Any) -> np.ndarray:
        return padded(self.normal(workload.tokens, width, dtype=dtype), workload.bucket)

    def matrix(self, form: Form, *shape: int) -> Matrix:
        """A stack of [..., inputs, outputs], which keeps its inputs' size."""
        *lead, inputs, outputs = shape
        if form.format is Format.PLAIN:
            return Matrix(stacked(self.normal(*shape, dtype=form.dtype, scale=inputs**-0.5)))
        specs = form.arrays(inputs, outputs)
        if form.format.is_fp8:
            spread = FP8_SPREAD
            arrays = {"values": self.normal(*shape, dtype=FP8, scale=spread)}
        else:
            spread = FP4_SPREAD * (STEPS_SPREAD if form.takes_fp8 else 1)
            arrays = {"values": self.words(*lead, *specs["values"].shape, below=256)}
            groups = specs["groups"]
            if form.takes_fp8:
                arrays["groups"] = self.words(*lead, *groups.shape, below=MOST_STEPS + 1)
            else:
                size = 1 if "scales" in specs else inputs**-0.5 / spread
                arrays["groups"] = (size * self.uniform(*lead, *groups.shape, low=0.5, high=2)).astype(groups.dtype)
        if "scales" in specs:
            arrays["scales"] = self.uniform(*lead, *specs["scales"].shape, low=0.5, high=1.5) * inputs**-0.5 / spread
        return matrix_of({name: stacked(array) for name, array in arrays.items()}, form)

    def words(self, *shape: int, below: int) -> np.ndarray:
        """Each of their bytes is below `below`."""
        return np.resize(self.rng.integers(below, size=4 * PERIOD, dtype=np.uint8).view(np.uint32), shape)


def padded(tokens: np.ndarray, bucket: int, value: float = np.nan) -> np.ndarray:
    return np.concatenate([tokens, np.full((bucket - len(tokens), *tokens.shape[1:]), value, tokens.dtype)])


def stacked(layer: np.ndarray) -> Any:
    """Words and bytes have no NaN, and are zeros instead."""
    shape = (LAYER + 1, *layer.shape)
    stack = np.zeros(shape, layer.dtype) if layer.dtype.kind == "u" else nans(*shape, dtype=layer.dtype)
    stack[LAYER] = layer
    return stack


def nans(*shape: int, dtype: Any) -> np.ndarray:
    return np.full(shape, np.array(np.nan, dtype))
