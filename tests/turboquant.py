"""TurboQuant in NumPy and float64, from docs/turboquant.md. It shares no code with the plugin, and packs nothing."""

import contextlib
import functools
import math
from unittest import mock

import ml_dtypes
import numpy as np

FORMATS = {  # the bits of a key, of its residual, and of a value
    "turboquant_k8v4": (8, 0, 4),
    "turboquant_4bit_nc": (4, 0, 4),
    "turboquant_k3v4_nc": (3, 0, 4),
    "turboquant_3bit_nc": (3, 0, 3),
    "turboquant_3bit_qjl": (2, 1, 3),
    "turboquant_2p5bit": (3, 0, 2),
}
SPACING = {2: 0.9957, 3: 0.5860, 4: 0.3352}


@functools.cache
def rotation(size, which):
    """Gram-Schmidt on the columns of a Gaussian matrix, by way of Cholesky."""
    gaussian = np.random.RandomState(2504).standard_normal((2, size, size))[which]
    return gaussian @ np.linalg.inv(np.linalg.cholesky(gaussian.T @ gaussian).T)


def nearest(unit, bits):
    if bits == 8:
        return unit.astype(ml_dtypes.float8_e4m3fn).astype(np.float64)
    codebook = SPACING[bits] * (np.arange(2**bits) - (2**bits - 1) / 2)
    return codebook[np.searchsorted((codebook[1:] + codebook[:-1]) / 2, unit)]


def restored(vectors, bits, residual_bits=0, *, turn=None, nudge=0):
    """What comes back of `vectors`, [..., size]. `nudge` is added to every coordinate just before it is rounded."""
    size = vectors.shape[-1]
    turn = rotation(size, 0) if turn is None else turn
    turned = vectors.astype(np.float64) @ turn.T
    length = functools.partial(np.linalg.norm, axis=-1, keepdims=True)
    levels = nearest(turned / length(turned) * math.sqrt(size) + nudge, bits)
    back = levels / length(levels) * length(turned)
    if residual_bits:
        residual = turned - back
        signs = np.sign(residual @ rotation(size, 1).T + nudge)
        mean_coordinate = math.gamma(size / 2) / math.gamma((size + 1) / 2) / math.sqrt(math.pi)  # of a unit vector
        back += signs @ rotation(size, 1) * length(residual) / (size * mean_coordinate)
    return back @ turn


def through(name, k, v, **settings):
    key_bits, residual_bits, value_bits = FORMATS[name]
    return restored(k, key_bits, residual_bits, **settings), restored(v, value_bits, **settings)


@contextlib.contextmanager
def in_transformers(restore):
    """Within this, every key and value that a transformers model attends to has been through `restore(k, v)`."""
    import torch

    attend = torch.nn.functional.scaled_dot_product_attention

    def attend_to_restored(q, k, v, **settings):
        return attend(q, *(torch.from_numpy(x).float() for x in restore(k.numpy(), v.numpy())), **settings)

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", attend_to_restored):
        yield
