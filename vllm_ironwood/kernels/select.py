"""One implementation of every operation, chosen by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import get_args

from jax import Array

from vllm_ironwood.kernels.all_gather.reference import all_gather
from vllm_ironwood.kernels.attention.cache import PagedCache
from vllm_ironwood.kernels.target import INTERPRETER, Target
from vllm_ironwood.specs import OPERATIONS, TPU7X, Chip, KernelsName, Operation

FOLDERS: dict[Operation, str] = {operation: operation for operation in OPERATIONS}
FOLDERS |= {"project": "projection", "paged_attention": "attention", "routed_experts": "experts"}


@dataclass(frozen=True)
class Kernels:
    """Each has the signature of its folder's reference."""

    references: tuple[Operation, ...]  # the operations that run no kernel
    chip: Chip  # that the work is tiled for
    project: Callable[..., Array]
    gated_delta: Callable[..., tuple]
    paged_attention: Callable[..., tuple]
    append_pages: Callable[..., PagedCache]
    routed_experts: Callable[..., Array]
    vision_attention: Callable[..., Array]
    all_gather: Callable[..., Array]
    reduce_scatter: Callable[..., Array]
    all_reduce: Callable[..., Array]
    all_to_all: Callable[..., Array]


def select_kernels(name: KernelsName, *, chip: Chip = TPU7X, references: tuple[Operation, ...] = ()) -> Kernels:
    """Every operation as "pallas", "interpret" or "reference", except that those in `references` are plain JAX.

    >>> select_kernels("interpret", references=("reduce_scatter",)).references
    ('reduce_scatter',)
    """
    if name not in get_args(KernelsName) or not set(references) <= set(OPERATIONS):
        raise ValueError(f"`name` must be one of {get_args(KernelsName)}, and `references` a tuple of {OPERATIONS}.")
    if name == "reference":
        references = OPERATIONS

    def find(operation: Operation, function: str) -> Callable:
        folder = f"{__package__}.{FOLDERS[operation]}"
        if operation in references:
            return getattr(import_module(f"{folder}.reference"), function)
        # Most calls are of `project`. It has no DMAs of its own, so Pallas's far quicker plain interpreter serves.
        interpreter = True if operation == "project" else INTERPRETER.interpret
        target = Target(chip, interpret=name == "interpret" and interpreter)
        return partial(getattr(import_module(f"{folder}.pallas"), function), target=target)

    return Kernels(
        references=references,
        chip=chip,
        all_gather=all_gather,
        append_pages=find("paged_attention", "append_pages"),  # its first half
        **{operation: find(operation, operation) for operation in OPERATIONS},
    )
