"""Our keys in `--additional-config`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from pydantic import PositiveInt
from vllm import envs
from vllm.config import VllmConfig

from vllm_ironwood.plugin.config.sizes import KEY as SIZES_KEY
from vllm_ironwood.plugin.config.sizes import Sizes
from vllm_ironwood.plugin.config.validation import find_faults
from vllm_ironwood.specs import KernelChoice, Layout, Precision

BAD_STATE_SLOTS = '"state_slots" must be a whole number above a rank\'s --max-num-seqs, not $value.'


class ShardingStrategy(TypedDict, total=False):
    enable_dp_attention: Literal[True, False]
    attn_dp_size: Any  # `Sizes.layout` checks it


class Sharding(TypedDict, total=False):
    sharding_strategy: ShardingStrategy


class AdditionalConfig(TypedDict, total=False):
    compile_cache: Any  # `cache_folder` checks it
    kernels: Any  # and `KernelChoice` this
    precision: Precision
    sharding: Sharding
    state_slots: Annotated[PositiveInt, BAD_STATE_SLOTS]
    placement: Literal["prefix", "round_robin"]


@dataclass(frozen=True)
class Settings:
    """None leaves the choice to the hardware and the model."""

    sizes: Sizes
    layout: Layout | None
    dp_attention: bool  # with no sizes, it asks for a rank on every device
    kernel_choice: KernelChoice
    precision: Precision | None
    compile_cache: Path
    placement: str
    state_slots: int | None  # per rank, without the null slot

    @classmethod
    def of(cls, config: VllmConfig) -> "Settings":
        is_float32 = str(config.model_config.dtype) == "torch.float32"
        caches_prefixes = config.cache_config.enable_prefix_caching
        sizes = Sizes(**config.additional_config[SIZES_KEY])
        return cls.read(given_settings(config), sizes, is_float32=is_float32, caches_prefixes=caches_prefixes)

    @classmethod
    def read(cls, given: dict[str, Any], sizes: Sizes, *, is_float32: bool, caches_prefixes: bool) -> "Settings":
        if faults := find_faults(AdditionalConfig, given, "--additional-config"):
            raise ValueError(faults[0])
        if is_float32 and (precision := given.get("precision")) not in (None, "checkpoint"):
            raise ValueError(f'--dtype float32 rounds nothing to FP8; remove it, or remove "precision": "{precision}".')
        kernel_choice = KernelChoice.read(given.get("kernels", {}))
        if kernel_choice.kernels == "interpret" and "compile_cache" in given:
            raise ValueError('Interpreted programs cannot be stored; remove "compile_cache" or "kernels".')
        if "state_slots" in given and not caches_prefixes:
            raise ValueError(
                'Only prefix caching uses spare state slots; remove "state_slots" or --no-enable-prefix-caching.'
            )
        strategy = given.get("sharding", {}).get("sharding_strategy", {})
        return cls(
            sizes=sizes,
            layout=sizes.layout(strategy),
            dp_attention=bool(strategy.get("enable_dp_attention")),
            kernel_choice=kernel_choice,
            precision="checkpoint" if is_float32 else given.get("precision"),
            compile_cache=cache_folder(given.get("compile_cache", str(Path(envs.VLLM_CACHE_ROOT, "ironwood")))),
            placement=given.get("placement", "prefix"),
            state_slots=given.get("state_slots"),
        )


def given_settings(config: VllmConfig) -> dict[str, Any]:
    """--additional-config as the user typed it."""
    return {key: value for key, value in config.additional_config.items() if key != SIZES_KEY}


def cache_folder(name: Any) -> Path:
    """It need not exist yet."""
    if not isinstance(name, str) or not name or re.match(r"\w+:/", name) or Path(name).expanduser().is_file():
        raise ValueError(f"Cannot keep compiled programs in {name!r}; name a folder. A bucket must be mounted first.")
    return Path(name).expanduser()
