"""What `precision: fast` does to 4-bit experts, beside what the formats themselves do. It runs on a CPU.

python -m benchmarks.four_bits [FILE.safetensors]     # Gaussian weights, or the MLPs in a file of real ones
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from safetensors.torch import load_file
from tabulate import tabulate

from vllm_ironwood.kernels.fp4 import MIDPOINTS, SIGN, Fp4Matrix, in_steps, join_words
from vllm_ironwood.kernels.matrix import FP8, FP8_MAX, round_to_fp8
from vllm_ironwood.specs.formats import SCALE_BLOCK, Format

LARGEST = 6.0  # of E2M1
TOKENS = 256


def quantise(weights: Array, format: Format) -> Fp4Matrix:
    """To the nearest values, with scales from each group's largest. weights: [inputs, outputs]."""
    groups = weights.reshape(-1, format.group, weights.shape[1])
    largest = jnp.maximum(jnp.abs(groups).max(axis=1), 1e-30)
    if format is Format.MXFP4:
        overall = 1.0
        scales = (2 ** (jnp.floor(jnp.log2(largest * 8 / 7)) - 2)).astype(jnp.float8_e8m0fnu)
    else:
        overall = float(largest.max()) / LARGEST / FP8_MAX
        scales = jnp.clip(largest / LARGEST / overall, 2**-9, FP8_MAX).astype(FP8)
    sizes = jnp.abs(groups) / (overall * scales.astype(jnp.float32)[:, None])
    codes = SIGN * (groups < 0) + sum(sizes > point for point in MIDPOINTS)
    columns = jnp.full((1, weights.shape[1]), overall)
    return Fp4Matrix(join_words(codes.reshape(weights.shape), bits=4), columns, groups=scales)


def errors(mlp: list[Array], format: Format) -> dict[str, float]:
    """Root mean squares, relative: of the weights, and of the MLP's result for Gaussian tokens."""
    x = jax.random.normal(jax.random.key(0), (TOKENS, len(mlp[0])))
    packed = [quantise(weights, format) for weights in mlp]
    stored = [matrix.decode() for matrix in packed]
    fast = [in_steps(matrix).decode() for matrix in packed]

    def run(matrices: list[Array], rounded: Callable[[Array], Array] = lambda x: x) -> Array:
        gate, up, down = matrices
        return rounded(jax.nn.silu(rounded(x) @ gate) * (rounded(x) @ up)) @ down

    def in_fp8(x: Array) -> Array:
        values, scales = round_to_fp8(x)
        return values.astype(jnp.float32) * scales

    def in_4_bits(x: Array) -> Array:
        return quantise(x.T, format).decode().T

    return {
        "weights: stored, from original": _error(stored, mlp),
        "weights: fast, from stored": _error(fast, stored),
        "weights: requantised in groups of 128, from stored": _error([_regrouped(w) for w in stored], stored),
        "result: checkpoint, from original": _error([run(stored)], [run(mlp)]),
        "result: fast, from original": _error([run(fast, in_fp8)], [run(mlp)]),
        "result: 4-bit activations, from original": _error([run(stored, in_4_bits)], [run(mlp)]),
        "result: fast, from checkpoint": _error([run(fast, in_fp8)], [run(stored)]),
    }


def _regrouped(weights: Array) -> Array:
    groups = weights.reshape(-1, SCALE_BLOCK, weights.shape[1])
    scales = jnp.maximum(jnp.abs(groups).max(axis=1, keepdims=True), 1e-30) / LARGEST
    return ((groups / scales).astype(jnp.float4_e2m1fn).astype(jnp.float32) * scales).reshape(weights.shape)


def _error(found: list[Array], true: list[Array]) -> float:
    wrong = sum(jnp.square(a - b).sum() for a, b in zip(found, true, strict=True))
    return float(jnp.sqrt(wrong / sum(jnp.square(b).sum() for b in true)))


def _mlps(file: Path | None) -> Iterator[list[Array]]:
    """Each one's gate, up and down. Real ones are trimmed to whole blocks."""
    if file is None:
        rng = np.random.default_rng(0)
        sides = (4096, 1024), (4096, 1024), (1024, 4096)
        yield [jnp.asarray(rng.standard_normal(side, np.float32) * side[0] ** -0.5) for side in sides]
        return
    tensors = load_file(file)
    for name in (name for name in tensors if name.endswith("gate_proj.weight")):
        matrices = (tensors[name.replace("gate_", f"{part}_")].float().numpy().T for part in ("gate", "up", "down"))
        yield [jnp.asarray(m[tuple(slice(side - side % SCALE_BLOCK) for side in m.shape)]) for m in matrices]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the error of 4-bit experts.")
    parser.add_argument("file", nargs="?", type=Path, help="safetensors with unquantised gate, up and down_proj")
    mlps = list(_mlps(file := parser.parse_args().file))
    if not mlps:
        parser.error(f"{file} has no gate_proj.weight; give a shard that holds whole MLPs")
    found = {format: [errors(mlp, format) for mlp in mlps] for format in (Format.NVFP4, Format.MXFP4)}
    names = found[Format.NVFP4][0]
    rows = [[name, *(np.mean([one[name] for one in each]) for each in found.values())] for name in names]
    print(tabulate(rows, headers=[f"Mean of {len(mlps)} MLPs", *found], tablefmt="github", floatfmt=".1%"))


if __name__ == "__main__":
    main()
