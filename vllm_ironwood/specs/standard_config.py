"""Rewrites a config.json and its overrides in one standard form, which we, vLLM and transformers all read alike.

With a vision tower, the text model's keys are under `text_config`; without one, they are at the top. `architectures`
and `model_type` say which. The rotary settings are in `rope_parameters`, and `quantization_config` is at the top.
"""

from collections.abc import Callable
from typing import Any

from vllm_ironwood.specs import rope
from vllm_ironwood.specs.architectures import family_of
from vllm_ironwood.specs.config_values import Section

Config = dict[str, Any]
ReadFile = Callable[[str], Config | None]  # a JSON file beside config.json, if it is there

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# Those that may stand at either level, and that the standard form gathers.
GATHERED = (*rope.OBJECTS, *rope.LOOSE_KEYS, *QUANTIZATION_KEYS, "tie_word_embeddings", "dtype", "torch_dtype")
OUTER_KEYS = ("architectures", "model_type", "text_config", "vision_config")


def standard_config(config: Config, overrides: Config | None = None, *, read_file: ReadFile = lambda _: None) -> Config:
    """A standard config is its own result. Raise ValueError for another model, or for settings that disagree."""
    saved = _levels(config, "config.json")
    changes = _levels(overrides or {}, "--hf-overrides")
    top = _without(saved[-1].values | changes[-1].values, GATHERED)
    text = {key: value for key, value in saved[-1].values.items() if key == "norm_topk_prob"} | saved[0].values
    # An override of a text model's key means that key wherever it is put.
    text |= _without(changes[-1].values, OUTER_KEYS)
    text |= changes[-1].section("text_config").values
    text = _without(text, (*GATHERED, "architectures", "text_config", "vision_config"))
    family = family_of(Section(top), Section(text if len(saved) > 1 else top))

    rope.check_saved(saved)
    rotary = rope.overridden(rope.gather(saved), changes)
    tower = saved[-1].section("vision_config").values | changes[-1].section("vision_config").values
    asks_for_text = any(name.endswith("ForCausalLM") for name in changes[-1].strings("architectures"))
    with_tower = bool(tower and len(saved) > 1 and family.type_with_tower) and not asks_for_text
    if not with_tower:  # text has the same position on all three axes
        rotary = _without(rotary, rope.MROPE_KEYS)

    ties = _deciding(saved, changes, ("tie_word_embeddings",))
    shared = {
        "tie_word_embeddings": any(level.flag("tie_word_embeddings", False) for level in ties),
        "dtype": _dtype(_deciding(saved, changes, ("dtype", "torch_dtype"))),
    }
    text |= shared | {"model_type": family.text_type, "rope_parameters": rope.completed(rotary, Section(text))}
    top = _without(top, OUTER_KEYS) | shared | {"architectures": [family.architecture(with_tower=with_tower)]}
    if quantization := _quantization(saved, changes, read_file):
        top["quantization_config"] = quantization
    if with_tower:
        return top | {"model_type": family.type_with_tower, "text_config": text, "vision_config": tower}
    return top | text


def text_of(config: Config) -> Section:
    """The text model's part of a config."""
    return _levels(config, "config.json")[0]


def _levels(config: Config, name: str) -> list[Section]:
    """The text model's level first, and the top one last. In a flat config they are the same."""
    if not isinstance(config, dict):
        raise ValueError(f"{name} holds a {type(config).__name__}; make it a JSON object.")
    top = Section(config, name)
    text = top.section("text_config")
    return [text, top] if text.values else [top]


def _without(values: Config, keys: tuple[str, ...]) -> Config:
    return {key: value for key, value in values.items() if key not in keys}


def _deciding(saved: list[Section], changes: list[Section], keys: tuple[str, ...]) -> list[Section]:
    """An override of one of a setting's keys replaces the setting at both levels."""
    return changes if any(key in level.values for level in changes for key in keys) else saved


def _dtype(levels: list[Section]) -> str | None:
    names = [level.string(key, "") for level in reversed(levels) for key in ("dtype", "torch_dtype")]
    return next(filter(None, names), None)


def _quantization(saved: list[Section], changes: list[Section], read_file: ReadFile) -> Config:
    """ModelOpt may keep its whole configuration, or the table of a mixed one, in a file of its own."""
    levels = _deciding(saved, changes, QUANTIZATION_KEYS)
    places = [level.section(key) for level in reversed(levels) for key in QUANTIZATION_KEYS]
    found = next((place for place in places if place.values), None)
    if found is None:
        apart = _modelopt_file(read_file).values if levels is saved else {}
        return {"quant_method": "modelopt"} | apart if apart else {}
    config = dict(found.values)
    if method := found.string("quant_method", ""):
        config["quant_method"] = method.lower().replace("compressed_tensors", "compressed-tensors")  # as vLLM does
    if str(config.get("quant_algo")).upper() == "MIXED_PRECISION" and "quantized_layers" not in config:
        file = _modelopt_file(read_file)
        table = file.section("quantization").section("quantized_layers").values
        config["quantized_layers"] = table or file.section("quantized_layers").values
        if not config["quantized_layers"]:
            raise ValueError("The mixed quantization_config has no quantized_layers; restore hf_quant_config.json.")
    return config


def _modelopt_file(read_file: ReadFile) -> Section:
    name = "hf_quant_config.json"
    return _levels(read_file(name) or {}, name)[-1]
