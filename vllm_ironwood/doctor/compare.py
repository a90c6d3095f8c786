"""How far a kernel's results are from its reference's, by NumPy."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np


class Difference(NamedTuple):
    error: float
    place: str  # such as "output[17] on device 3"


def largest_difference(actual: tuple, expected: tuple) -> Difference:
    """Over a trial's output and cache, on every device. Each piece is deleted once it has been read."""
    differences = []
    for (name, ours), theirs in zip(_named(actual).items(), _named(expected).values(), strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            types = f"{ours.dtype}{list(ours.shape)} and not {theirs.dtype}{list(theirs.shape)}"
            return Difference(math.inf, f"{name}, which is {types}")
        for own, other in zip(ours.addressable_shards, theirs.addressable_shards, strict=True):
            device = own.device.id
            error, index = largest_error(_take(own.data), _take(other.data), allow_nan=name != "output")
            differences.append(Difference(error, f"{name}{index} on device {device}"))
    return max(differences, key=lambda difference: difference.error)


def largest_error(actual: np.ndarray, expected: np.ndarray, *, allow_nan: bool) -> tuple[float, list[int]]:
    """The largest of |actual - expected| / |expected| over the vectors, in Euclidean norms, and that vector's index.

    A vector is a row of a matrix, or else the last two axes: one head's state, or its keys in one page. So zeros must
    be exact. A NaN makes the error infinite, unless `allow_nan` and both sides have it.
    """
    lead = actual.shape[: max(actual.ndim - 2, 1)]
    # NumPy gets an array in its device's order of axes, and can view only a row-major one as bytes.
    actual, expected = (np.ascontiguousarray(x).reshape(math.prod(lead), -1) for x in (actual, expected))
    # Most of a cache is untouched, and comparing bits is far quicker than widening them.
    suspects = (actual.view(np.uint8) != expected.view(np.uint8)).any(axis=1)
    if not allow_nan:
        suspects |= ~np.isfinite(expected).all(axis=1)
    ours, theirs = (x[suspects].astype(np.float32) for x in (actual, expected))
    if allow_nan:
        free = np.isnan(ours) & np.isnan(theirs)
        ours[free] = theirs[free] = 0
    errors = np.zeros(len(actual))
    with np.errstate(all="ignore"):
        distances = np.linalg.norm(ours - theirs, axis=1)
        errors[suspects] = np.where(distances == 0, 0, distances / np.linalg.norm(theirs, axis=1))
    errors[np.isnan(errors)] = np.inf
    return float(errors.max()), [int(index) for index in np.unravel_index(errors.argmax(), lead)]


def _named(results: tuple) -> dict[str, Any]:
    output, cache = results
    return {"output": output} | {path[0].name: array for path, array in jax.tree.leaves_with_path(cache)}


def _take(piece: jax.Array) -> np.ndarray:
    """JAX would keep a copy on the host for as long as the piece lives."""
    values = np.asarray(piece)
    piece.delete()
    return values
