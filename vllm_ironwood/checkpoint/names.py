"""Gives a checkpoint's tensors the names that `specs/weights.py` uses, however a trainer or a converter spelt them."""

import math
import re
from collections.abc import Iterator, Mapping

from vllm_ironwood.checkpoint.headers import DTYPES, StoredTensor
from vllm_ironwood.specs import ModelSpec

# Whatever wrapped the model, its parts are known by how their own names start.
PARTS = re.compile(
    r"(?:\w+\.)*?(?:(visual\.|vision_tower\.|mtp\.|lm_head\.)|(layers\.\d|embed_tokens\.|norm\.weight$))"
)
KV_SCALE = re.compile(r"(.*\.self_attn\.)(?:attn\.|[kv]_proj\.)?(?:([kv]|kv)_scale|([kv])_proj\.output_scale)")
STACKED_EXPERTS = re.compile(r"(.*\.experts\.)(gate_up|down)_proj(?:\.weight)?(_\w+)?")


def rename(stored: Mapping[str, StoredTensor], model: ModelSpec, *, with_draft: bool) -> dict[str, StoredTensor]:
    """Leave out the parts that are not served. Raise ValueError if two tensors stand for the same weight."""
    unserved = tuple(root for root, is_served in (("visual.", model.vision), ("mtp.", with_draft)) if not is_served)
    tensors: dict[str, StoredTensor] = {}
    for stored_name, whole in stored.items():
        if (standard := _without_prefix(stored_name)).startswith(unserved):
            continue
        for name, tensor in _spellings(standard, whole._replace(stored_name=stored_name), model):
            if (other := tensors.setdefault(name, tensor)) is not tensor:
                raise ValueError(
                    f"{other.stored_name} in {other.file} and {stored_name} in {tensor.file} stand for the same "
                    "weight; remove the one that is out of date."
                )
    return tensors


def _without_prefix(name: str) -> str:
    if not (part := PARTS.match(name)):
        return name
    return name[part.start(1) :].replace("vision_tower.", "visual.") if part[1] else "model." + name[part.start(2) :]


def _spellings(name: str, tensor: StoredTensor, model: ModelSpec) -> Iterator[tuple[str, StoredTensor]]:
    if name.endswith("_scale") and (scale := KV_SCALE.fullmatch(name)):
        yield from ((f"{scale[1]}{kind}_scale", tensor) for kind in scale[2] or scale[3])
    elif model.experts and (stack := STACKED_EXPERTS.fullmatch(name)):
        if not stack[3]:
            _refuse_transposed(tensor, stack[2], width=model.experts.width, hidden=model.hidden)
        yield from _unstack(tensor, *stack.groups(""), experts=model.experts.count)
    else:
        yield name, tensor


def _refuse_transposed(tensor: StoredTensor, projections: str, *, width: int, hidden: int) -> None:
    sides = (2 * width, hidden) if projections == "gate_up" else (hidden, width)
    if tensor.shape[1:] != sides and tensor.shape[1:] == sides[::-1]:
        raise ValueError(f"{tensor.stored_name} is transposed; save the experts as [experts, outputs, inputs].")


def _unstack(
    tensor: StoredTensor, prefix: str, projections: str, suffix: str, *, experts: int
) -> Iterator[tuple[str, StoredTensor]]:
    """Each expert's gate and up are runs of a stack's bytes, so they can be read as tensors of their own."""
    if tensor.dtype not in DTYPES or tensor.shape[:1] != (experts,):
        raise ValueError(
            f"{tensor.stored_name} is {tensor.dtype} {list(tensor.shape)}, which is no stack of {experts} experts; "
            "check that config.json and the weights are of one model."
        )
    names = projections.split("_")
    rows, *rest = tensor.shape[1:] or (1,)
    runs = 1 if rows % len(names) else len(names)  # a single scale serves both
    shape = (rows // runs, *rest)
    run_bytes = math.prod(shape) * DTYPES[tensor.dtype].itemsize
    for expert in range(experts):
        for index, name in enumerate(names):
            offset_bytes = tensor.offset_bytes + (expert * runs + index % runs) * run_bytes
            own = tensor._replace(offset_bytes=offset_bytes, shape=shape)
            yield f"{prefix}{expert}.{name}_proj.weight{suffix}", own
