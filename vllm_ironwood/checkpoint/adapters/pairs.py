"""Matches an adapter's tensors to the model's matrices, by their names and shapes alone."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vllm_ironwood.checkpoint.adapters.config import CONFIG_FILE, MERGE, SAVE_AGAIN, AdapterConfig
from vllm_ironwood.checkpoint.headers import Header
from vllm_ironwood.checkpoint.names import PARTS
from vllm_ironwood.specs import WeightSpec

WRAPPER = "base_model.model."  # what PEFT puts before the trained model's own names
HALF = re.compile(r"(?P<module>.*)\.lora_(?P<half>[AB])(\.default)?\.weight")
FLOATS = ("F64", "F32", "F16", "BF16")
NOT_SERVED = {
    r"\b(visual|vision_tower)\.": "the vision tower",
    r"\bmtp\.": "the draft head",
    r"\.experts\.": "the routed experts",
    r"\.mlp\.gate\.": "a router",
    r"\bembed_tokens\.": "the embeddings",
    r"\blm_head\.": "the output head",
}
OTHER_MODEL = "check that it was trained on this model"


class Pair(NamedTuple):
    """The update to one stored matrix is `scale * b @ a`. Both are names of tensors."""

    a: str  # [rank, inputs]
    b: str  # [outputs, rank]
    scale: float


def find_pairs(
    header: Header, config: AdapterConfig, weights: Iterable[WeightSpec], *, max_rank: int
) -> dict[str, Pair]:
    """By the stored name of the matrix. Raise ValueError unless every tensor is part of one."""
    shapes = {
        name: (1, *weight.shape)[-2:]  # the shared expert's gate is held as a vector
        for weight in weights
        for layer in range(len(weight.layers))
        for name in weight.stored_names(layer)
    }
    pairs = {}
    for matrix, (module, halves) in _by_matrix(header, shapes).items():
        if len(halves) < 2:
            raise ValueError(f"{module} has only lora_{''.join(halves)}, of lora_A and lora_B; {SAVE_AGAIN}.")
        rank, scale = config.rank_and_scale(module)
        if rank > max_rank:
            raise ValueError(f"{module} has rank {rank}, and --max-lora-rank is {max_rank}; raise that.")
        outputs, inputs = shapes[matrix]
        for name, shape in (halves["A"], (rank, inputs)), (halves["B"], (outputs, rank)):
            tensor = header[name]
            if tensor.dtype not in FLOATS:
                raise ValueError(f"{name} is {tensor.dtype!s:.20}; save it in float32, float16 or bfloat16.")
            if tensor.shape != shape:
                raise ValueError(
                    f"{name} is {list(tensor.shape)!s:.80}, where this model and the rank in {CONFIG_FILE} need "
                    f"{list(shape)}; {OTHER_MODEL}."
                )
        pairs[matrix] = Pair(halves["A"], halves["B"], scale)
    if not pairs:
        raise ValueError(f"It holds no tensor; gather the weights of a sharded trainer, and {SAVE_AGAIN}.")
    return pairs


def _by_matrix(names: Iterable[str], shapes: Mapping[str, tuple]) -> dict[str, tuple[str, dict[str, str]]]:
    """The module as the trained model calls it, and the names of its "A" and "B"."""
    found: dict[str, tuple[str, dict[str, str]]] = {}
    for name in sorted(names):
        half = HALF.fullmatch(name)
        part = PARTS.match(name)
        matrix = f"model.{half['module'][part.start(2) :]}.weight" if half and part and part[2] else ""
        if not half or matrix not in shapes:
            raise ValueError(_why_not_served(name, is_half=bool(half)))
        _, halves = found.setdefault(matrix, (half["module"].removeprefix(WRAPPER), {}))
        if (other := halves.setdefault(half["half"], name)) != name:
            raise ValueError(f"{other} and {name} stand for the same weight; {SAVE_AGAIN}.")
    return found


def _why_not_served(name: str, *, is_half: bool) -> str:
    for pattern, part in NOT_SERVED.items():
        if re.search(pattern, name):
            return f"It changes {part} ({name:.200}), which no adapter may; leave that out in training, or {MERGE}."
    if is_half:
        return f"{name:.200} is of no projection that an adapter may change here; {OTHER_MODEL}, or {MERGE}."
    return f"{name:.200} is neither a lora_A nor a lora_B weight; {MERGE}."
