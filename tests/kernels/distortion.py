"""TurboQuant's error on vectors of 256.

Distortion is the mean squared error of a unit vector. The vectors are far from random directions: a few coordinates
hold most of their length, as in real keys. The slope is that of a key's estimated inner products on the true ones.
"""

import functools
import math

import numpy as np

from vllm_ironwood.kernels.attention import turboquant
from vllm_ironwood.specs.codecs import Codec, Stage

PAPER = {1: 0.36, 2: 0.117, 3: 0.03, 4: 0.009}  # arXiv 2504.19874, theorem 1
SIZE = 256
VECTORS = 4096


@functools.cache
def unit_vectors() -> np.ndarray:
    vectors = np.random.default_rng(0).standard_t(2, (VECTORS, SIZE))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def rotated() -> np.ndarray:
    return turboquant.rotations(SIZE)[turboquant.VECTORS] @ unit_vectors().T


def best_distortion(bits: int) -> float:
    """With the paper's codebook: Lloyd's algorithm on the density of one coordinate of a point on the sphere."""
    grid = np.linspace(-6, 6, 20_000) / math.sqrt(SIZE)
    density = (1 - grid**2) ** ((SIZE - 3) / 2)
    codebook = np.linspace(-2, 2, 2**bits) / math.sqrt(SIZE)
    for _ in range(500):
        cell = np.searchsorted((codebook[1:] + codebook[:-1]) / 2, grid)
        codebook = np.bincount(cell, density * grid) / np.bincount(cell, density)
    return distortion(codebook[np.searchsorted((codebook[1:] + codebook[:-1]) / 2, rotated())])


def served_distortion(bits: int) -> float:
    """With evenly spaced levels, scaled to keep the vector's length. One bit is only ever served as QJL."""
    levels, scales = turboquant.quantise(Stage(bits, 0, 0), rotated())
    return distortion(levels * scales)


def inner_product_slope(codec: Codec) -> float:
    """Each key meets a query at 60 degrees to it."""
    keys = rotated()
    queries = 0.5 * keys + math.sqrt(0.75) * np.roll(keys, 1, axis=1)
    true, estimated = ((queries * side).sum(axis=0) for side in (keys, round_trip(codec)[0]))
    return float(estimated @ true / (true @ true))


def round_trip(codec: Codec) -> tuple[np.ndarray, ...]:
    turns = turboquant.rotations(SIZE)
    stored = turboquant.encode(codec, turns, k=unit_vectors(), v=unit_vectors())
    return tuple(map(np.asarray, turboquant.decode(codec, turns, *stored)))


def distortion(restored: np.ndarray) -> float:
    return float(((restored - rotated()) ** 2).sum(axis=0).mean())
