"""Gives a model's matrices the formats that its config declares, that its files hold, or that a flag asks for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_ironwood.specs.formats import UNQUANTISED, Encoding, Format
from vllm_ironwood.specs.layout import Layout
from vllm_ironwood.specs.model import ModelSpec
from vllm_ironwood.specs.quantization import DRAFT, HEAD, is_expert
from vllm_ironwood.specs.quantization_config import check_quantization, read_quantization
from vllm_ironwood.specs.weight import MatrixSpec, WeightSpec
from vllm_ironwood.specs.weights import weights_of

TEXT_ROOTS = ("model.language_model.", "language_model.model.", "model.")  # a config may spell the path in any way


def with_declared_formats(model: ModelSpec, config: dict[str, Any] | None) -> ModelSpec:
    """`config` is config.json's `quantization_config`. Raise ValueError for a format that we cannot load.

    Configs often fail to mention that the routers and the tower are left alone, so only the headers can say otherwise.
    """
    if not config:
        return model
    quantization, encoding_of = read_quantization(config)
    stored = {
        weight.path: tuple(encoding_of(_modules(layer + weight.names[0])) for layer in weight.layers)
        for weight in _all_weights(model)
        if _is_usually_quantised(weight)
    }
    return with_encodings(replace(model, quantization=quantization), stored)


def _is_usually_quantised(weight: WeightSpec) -> bool:
    has_kernel = isinstance(weight, MatrixSpec) and weight.has_kernel
    return has_kernel or weight.path in (HEAD, "delta_net.beta_and_time_step")


def with_encodings(model: ModelSpec, stored: Mapping[str, tuple[Encoding, ...]]) -> ModelSpec:
    """`stored` has each layer's encoding, by the matrix's path."""
    formats = {
        weight.path: {encoding.format for encoding in stored.get(weight.path, [UNQUANTISED])}
        for weight in _kernel_matrices(model)
    }
    kept = {}
    for path, own in formats.items():
        if is_expert(path):  # one kernel takes all three of their matrices
            siblings = [other for other in formats if other.rpartition(".")[0] == path.rpartition(".")[0]]
            own = own.union(*(formats[other] for other in siblings))
        if own != {Format.PLAIN}:
            kept[path] = Format.MIXED if len(own) > 1 else min(own)
    quantised = {path: layers for path, layers in sorted(stored.items()) if set(layers) != {UNQUANTISED}}
    return replace(model, quantization=replace(model.quantization, stored=quantised, kept=kept))


def disagreements(declared: ModelSpec, found: ModelSpec) -> list[str]:
    """The modules whose format in the files is not the config's."""
    modules = (
        weight.module
        for weight in _all_weights(declared)
        if _is_usually_quantised(weight)
        and declared.quantization.stored.get(weight.path) != found.quantization.stored.get(weight.path)
    )
    return list(dict.fromkeys(modules))


def as_the_flag_asks(model: ModelSpec, flag: str | None) -> ModelSpec:
    """`flag` is `--quantization`. With fp8, an unquantised checkpoint is held as Qwen's FP8 ones are."""
    if flag is None:
        return model
    method = check_quantization(flag)
    quantization = model.quantization
    # Without drafts, the head has the formats that the config declares, even if that is out of date.
    if any(not path.startswith(DRAFT) for path in quantization.stored):
        if method != quantization.method:
            raise ValueError(f"The checkpoint is quantised by {quantization.method}; remove --quantization {flag}.")
        return model
    if method != "fp8":
        raise ValueError(f"vllm-ironwood cannot quantise a checkpoint to {flag}; use --quantization fp8, or remove it.")
    kept = {weight.path: Format.FP8_BLOCKS for weight in _kernel_matrices(model)}
    if not kept:
        raise ValueError("No matrix of this model is made of whole 128 x 128 blocks; remove --quantization.")
    return replace(model, quantization=replace(quantization, method=quantization.method or method, kept=kept))


def _all_weights(model: ModelSpec) -> tuple[WeightSpec, ...]:
    return weights_of(model, Layout(1), with_draft=True, with_kv_scales=False)


def _kernel_matrices(model: ModelSpec) -> list[MatrixSpec]:
    return [weight for weight in _all_weights(model) if isinstance(weight, MatrixSpec) and weight.can_stay_quantised]


def _modules(name: str) -> list[str]:
    """Each spelling of the module that holds a tensor."""
    module = name.removesuffix(".weight")
    return [module.replace("model.", root, 1) for root in TEXT_ROOTS] if module.startswith("model.") else [module]
