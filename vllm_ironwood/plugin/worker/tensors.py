"""A trainer's torch tensors, as arrays."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from vllm_ironwood.checkpoint.headers import DTYPES
from vllm_ironwood.compilation.cache_key import digest

NUMPY_DTYPES = {getattr(torch, dtype.name): dtype for dtype in DTYPES.values()}
ONE_PROCESS = (
    "Tensors reach the worker only if the engine is in the trainer's process; set VLLM_ENABLE_V1_MULTIPROCESSING=0, "
    "or save them and pass weights_path"
)


def named_arrays(weights: Any) -> Iterator[tuple[str, np.ndarray]]:
    """`weights` is a state dict, or has pairs of a name and a tensor. An array shares its tensor's memory if it can."""
    if isinstance(weights, str) or not isinstance(weights, Iterable):
        raise ValueError("The weights must be pairs of a name and a torch tensor; pass a folder as weights_path.")
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        match pair:
            case (str(name), torch.Tensor() as tensor):
                yield name, _as_array(name, tensor)
            case (str(name), other):
                raise ValueError(f"{name} is a {type(other).__name__}, not a torch tensor. {ONE_PROCESS}.")
            case _:
                raise ValueError("The weights must be pairs of a name and a tensor, as from named_parameters().")


def _as_array(name: str, tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype not in NUMPY_DTYPES:
        raise ValueError(f"{name} is {tensor.dtype}; send it as float32 or bfloat16.")
    if tensor.is_meta or hasattr(tensor, "full_tensor"):
        raise ValueError(f"{name} is a meta tensor or a shard; gather it first, as with full_tensor().")
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().view(NUMPY_DTYPES[tensor.dtype]).reshape(tuple(tensor.shape))


class Checksums:
    """Of every byte, since a step of training may change few. The order of the tensors does not count."""

    def __init__(self) -> None:
        self._by_name: dict[str, int] = {}

    def add(self, name: str, array: np.ndarray) -> None:
        self._by_name[name] = zlib.crc32(array.reshape(-1).view(np.uint8).data)

    def fingerprint(self) -> str:
        return digest(repr(sorted(self._by_name.items())).encode())[:16]
