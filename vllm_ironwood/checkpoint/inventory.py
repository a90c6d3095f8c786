"""Holds a checkpoint's headers against its config, and reads from them each matrix's format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from vllm_ironwood.checkpoint.headers import Header, StoredTensor
from vllm_ironwood.checkpoint.names import rename
from vllm_ironwood.checkpoint.parts import Part, parts_of
from vllm_ironwood.specs import UNQUANTISED, Encoding, Layout, MatrixSpec, ModelSpec, WeightSpec
from vllm_ironwood.specs.declared import with_encodings
from vllm_ironwood.specs.quantization import DRAFT, HEAD, Quantization
from vllm_ironwood.specs.weights import EMBEDDING_NAME, HEAD_NAME, weights_of

ONE_MODEL = "check that config.json and the weights are of one model"
# Activations are never rounded with a scale from calibration. The last two repeat what the config says.
UNUSED = re.compile(
    r".*\.((input|input_global|output|q|k|v|prob)_(scale|zero_point)|weight_shape|rotary_emb\.(original_)?inv_freq)"
)
OF_A_FORMAT = re.compile(r".*\.(weight_\w+|qweight|qzeros|scales|g_idx)")


def as_stored(model: ModelSpec, stored: Header, *, with_draft: bool) -> ModelSpec:
    """The config's `model`, with the formats and the head that the files have. Raise ValueError if they do not fit."""
    tensors = rename(stored, model, with_draft=with_draft)
    if EMBEDDING_NAME in tensors and any(name.startswith("lm_head.") for name in tensors):
        model = replace(model, tied_embeddings=False)  # it may have been trained apart
    weights = weights_of(model, Layout(1), with_draft=with_draft, with_kv_scales=False)
    found = _encodings(weights, model.quantization, tensors)
    if not model.quantization.kv_format and any(name.endswith((".k_scale", ".v_scale")) for name in tensors):
        model = replace(model, quantization=replace(model.quantization, kv_format="FP8"))
    model = with_encodings(model, model.quantization.stored | found)
    _checked(tensors, model, weights_of(model, Layout(1), with_draft=with_draft, with_kv_scales=False))
    return model


def find_tensors(stored: Mapping[str, StoredTensor], model: ModelSpec, weights: Sequence[WeightSpec]) -> Header:
    """The tensors of `weights`, by our names. Raise ValueError if one is amiss, or if another has no place."""
    with_draft = any(weight.path.startswith(DRAFT) for weight in weights)
    return _checked(rename(stored, model, with_draft=with_draft), model, weights)


def encodings_in(tensors: Header, model: ModelSpec, weights: Sequence[WeightSpec]) -> Quantization:
    """How `tensors`, which have our names, store `weights`. Raise ValueError unless they are exactly those."""
    quantization = replace(model.quantization, stored=_encodings(weights, model.quantization, tensors))
    _checked(tensors, replace(model, quantization=quantization), weights)
    return quantization


def _checked(tensors: Header, model: ModelSpec, weights: Sequence[WeightSpec]) -> Header:
    if model.tied_embeddings and EMBEDDING_NAME not in tensors and HEAD_NAME in tensors:
        tensors[EMBEDDING_NAME] = tensors.pop(HEAD_NAME)  # savers keep one name of a shared tensor, and not always ours
    expected = dict(expected_tensors(model, weights))
    if faulty := [name for name, part in expected.items() if not part.fits(tensors.get(name))]:
        raise ValueError(_fault(faulty, expected, tensors, model.quantization))

    others = (name for name in tensors if name not in expected)
    if extra := [tensors[name].stored_name for name in others if not UNUSED.fullmatch(name)]:
        raise ValueError(f"The model has no place for {_some(extra)}; {_remedy_for_extra(extra[0])}.")
    return {name: tensors[name] for name in expected if name in tensors}


def expected_tensors(model: ModelSpec, weights: Sequence[WeightSpec]) -> Iterator[tuple[str, Part]]:
    quantization = model.quantization
    for weight in weights:
        for layer in range(len(weight.layers)):
            parts = parts_of(weight, quantization.encoding(weight.path, layer), method=quantization.method).values()
            yield from ((part.name_in(name), part) for name in weight.stored_names(layer) for part in parts)


def _encodings(
    weights: Sequence[WeightSpec], quantization: Quantization, tensors: Header
) -> dict[str, tuple[Encoding, ...]]:
    return {
        weight.path: tuple(_encoding(weight, layer, quantization, tensors) for layer in range(len(weight.layers)))
        for weight in weights
        if isinstance(weight, MatrixSpec) or weight.path == HEAD
    }


def _encoding(weight: WeightSpec, layer: int, quantization: Quantization, tensors: Header) -> Encoding:
    """The one that fits the layer's first matrix, of those that the config knows. Failing that, the nearest."""
    name = weight.stored_names(layer)[0]

    def likeness(encoding: Encoding) -> tuple[bool, bool]:
        parts = parts_of(weight, encoding, method=quantization.method)
        fits = {role: part.fits(tensors.get(part.name_in(name))) for role, part in parts.items()}
        return all(fits.values()), fits["values"]

    return max((quantization.encoding(weight.path, layer), UNQUANTISED, *quantization.declared), key=likeness)


def _fault(faulty: list[str], expected: Mapping[str, Part], tensors: Header, quantization: Quantization) -> str:
    name = faulty[0]
    part = expected[name]
    tensor = tensors.get(name)
    module = name.rpartition(".")[0] + "."
    beside = [other for other in tensors if other.startswith(module) and OF_A_FORMAT.fullmatch(other)]
    if tensor is None:
        is_about_format = bool(beside) or (module + "weight" in tensors and part.suffix != "weight")
    else:  # values of the right type and another shape are another model's
        is_about_format = part.suffix != "weight" or tensor.dtype not in part.dtypes
    if is_about_format:
        remedy = _remedy_for_format(name, quantization)
    else:
        remedy = _remedy_for_missing(name, tensors) if tensor is None else ONE_MODEL
    if tensor is None:
        instead = f", and has {tensors[beside[0]].stored_name}" if beside and beside[0] not in expected else ""
        return f"The checkpoint lacks {_some([other for other in faulty if other not in tensors])}{instead}; {remedy}."
    if tensor.dtype not in part.dtypes:
        return f"{tensor.stored_name} is stored as {tensor.dtype}, not {' or '.join(part.dtypes)}; {remedy}."
    if "conv1d" in name and tensor.shape[-1:] == (1,):  # MLX also adds one to the norms' weights
        remedy = "MLX converted these weights, so serve the checkpoint that they were made from"
    whose = "gives each expert" if ".experts." in name and not re.search(r"experts\.\d", tensor.stored_name) else "has"
    return f"{tensor.stored_name} {whose} the shape {list(tensor.shape)}, not {list(part.shape)}; {remedy}."


def _remedy_for_format(name: str, quantization: Quantization) -> str:
    if not quantization.method:
        return "the weights look quantised, so give config.json the quantization_config that they were saved with"
    declared = ", ".join(map(str, quantization.declared)) or "no format"
    remedy = f"quantization_config declares {declared}, so check that it is the one that the weights were saved with"
    if re.search(r"experts\.[1-9]|in_proj_a", name):
        return f"{remedy}. All of a layer's experts must share a format, as must in_proj_a and in_proj_b"
    if re.search("shared_expert_gate|embed", name):
        return "the embeddings and shared_expert_gate cannot be quantised; quantise the model again without them"
    return remedy + {"visual": ", or pass --language-model-only", "mtp": ", or remove --speculative-config"}.get(
        name.partition(".")[0], ""
    )


def _remedy_for_missing(name: str, tensors: Header) -> str:
    if any(".lora_" in other for other in tensors):
        return _remedy_for_extra(".lora_")
    if name.startswith("lm_head."):
        return 'if the head is the embedding, set "tie_word_embeddings": true in config.json'
    if name.startswith("mtp."):
        return "remove --speculative-config, or copy the base model's mtp.* tensors into a file beside the shards"
    return f"pass --language-model-only, or {ONE_MODEL}" if name.startswith("visual.") else ONE_MODEL


def _remedy_for_extra(name: str) -> str:
    if ".lora_" in name:
        return "the weights hold an adapter that is not merged, so save the result of PEFT's merge_and_unload()"
    if OF_A_FORMAT.fullmatch(name):
        return "no format fits it, its matrix and quantization_config, so quantise or export the model again"
    return ONE_MODEL


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
