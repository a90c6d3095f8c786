"""Gathers a config's rotary settings from each place and spelling into one `rope_parameters`, and reads that."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from vllm_ironwood.specs.config_values import Section, is_list_of
from vllm_ironwood.specs.model import Yarn

OBJECTS = ("rope_parameters", "rope_scaling")
MROPE_KEYS = ("mrope_section", "mrope_interleaved")
# These may also stand beside the objects.
LOOSE_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings", *MROPE_KEYS)
YARN_KEYS = (*Yarn.__annotations__, "mscale", "mscale_all_dim")
KEYS = ("rope_type", "rope_theta", "partial_rotary_factor", *MROPE_KEYS, *YARN_KEYS)
BUILT_FOR: dict[str, tuple[Any, ...]] = {
    "rope_type": ("default", "yarn"),
    "mscale": (1,),
    "mscale_all_dim": (0,),
    "mrope_interleaved": (True,),
}


def gather(levels: Sequence[Section]) -> dict[str, Any]:
    """All that the levels of one config say. Raise ValueError if they disagree."""
    rope: dict[str, Any] = {}
    for key, value in _settings(levels):
        known = rope.setdefault(key, value)
        if key == "rope_type" and "default" in (known, value):  # YaRN was added beside what the checkpoint came with
            rope[key] = value if known == "default" else known
        elif known != value and key != "partial_rotary_factor":  # transformers writes its default beside the true one
            raise ValueError(f"{key} is given as both {known!r} and {value!r}; give it once, in rope_parameters.")
    return rope


def _settings(levels: Sequence[Section]) -> Iterator[tuple[str, Any]]:
    for level in levels:
        for name in OBJECTS:
            yield from _respelt(level.section(name)).items()
        yield from ((key, level.values[key]) for key in LOOSE_KEYS if level.values.get(key) is not None)


def _respelt(rope: Section) -> dict[str, Any]:
    given = {key: value for key, value in rope.values.items() if value is not None}
    names = [given.pop(key) for key in ("rope_type", "type") if key in given]
    types = ["default" if name == "mrope" else name for name in names]
    if types and types[0] != types[-1]:
        raise ValueError(f"{rope.name} has the types {names}; give rope_type alone, in rope_parameters.")
    if unknown := given.keys() - set(KEYS):
        raise ValueError(f"Remove {min(unknown)!r} from {rope.name}: rope_parameters takes {', '.join(KEYS)}.")
    return given | ({"rope_type": types[0]} if types else {})


def check_saved(levels: Sequence[Section]) -> None:
    """Refuse what crashes vLLM, which loads config.json as it is for the tokenizer. The text model's level is first."""
    for level, name in product(levels, OBJECTS):
        written = level.section(name)
        rope = _respelt(written)
        if rope.get("rope_type") == "yarn" and level is not levels[0]:
            raise ValueError(f"YaRN cannot stand above text_config; move {name} into text_config's rope_parameters.")
        if rope.get("rope_type") == "yarn" and "factor" not in rope:
            raise ValueError("YaRN needs a factor beside its type; give both in rope_parameters.")
        if "mrope" in written.values.values() and "mrope_section" not in rope:
            raise ValueError(f"The type mrope in {name} lacks an mrope_section; give rope_parameters one, and no type.")


def overridden(rope: dict[str, Any], levels: Sequence[Section]) -> dict[str, Any]:
    """`rope` with the overrides' settings, key by key. The type `default`, or a null object, turns YaRN off."""
    changes = gather(levels)
    if any(level.values.get(name, {}) is None for level in levels for name in OBJECTS):
        changes.setdefault("rope_type", "default")
    if changes.get("rope_type") == "default":
        rope = {key: value for key, value in rope.items() if key not in YARN_KEYS}
    return rope | changes


def completed(rope: dict[str, Any], text: Section) -> dict[str, Any]:
    """With transformers' defaults, but for its theta of 10,000, which none of Qwen's models has."""
    if "rope_theta" not in rope:
        raise ValueError("The config gives no rope_theta; add the base model's to rope_parameters.")
    rope = {"rope_type": "default", "partial_rotary_factor": 0.25} | rope
    Section(rope, "rope_parameters").refuse_other_values(BUILT_FOR)
    if rope["rope_type"] == "yarn":
        return {"original_max_position_embeddings": text.count("max_position_embeddings")} | rope
    if rope.get("factor", 1) != 1:
        raise ValueError('A factor needs "rope_type": "yarn"; give both in rope_parameters, or neither.')
    return {key: value for key, value in rope.items() if key not in YARN_KEYS}


def rotary_dim(rope: Section, head_dim: int) -> int:
    fraction = rope.number("partial_rotary_factor")
    width = int(head_dim * fraction)
    if width % 2 or not 0 < width <= head_dim:
        raise ValueError(
            f"A partial_rotary_factor of {fraction} turns {width} of a head's {head_dim} dimensions; "
            "give one in rope_parameters that turns an even number of them."
        )
    return width


def mrope_sections(rope: Section) -> tuple[int, ...]:
    def is_valid(sections: Any) -> bool:
        return is_list_of(int, sections) and len(sections) == 3 and min(sections) >= 0

    return tuple(rope.get("mrope_section", (11, 11, 10), "three counts: for time, height and width", is_valid))


def read_yarn(rope: Section) -> Yarn | None:
    if rope.string("rope_type") != "yarn":
        return None
    if "factor" not in rope.values or rope.number("factor") < 1:
        raise ValueError("YaRN needs a factor of at least 1; give it in rope_parameters.")
    factor = rope.number("factor")
    return Yarn(
        factor=factor,
        original_max_position_embeddings=rope.count("original_max_position_embeddings"),
        attention_factor=rope.number("attention_factor", 1 + 0.1 * math.log(factor)),
        beta_fast=rope.number("beta_fast", Yarn.beta_fast),
        beta_slow=rope.number("beta_slow", Yarn.beta_slow),
        truncate=rope.flag("truncate", Yarn.truncate),
    )
