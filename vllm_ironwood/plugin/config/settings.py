"""Our keys in `--additional-config`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from vllm import envs
from vllm.config import VllmConfig

from vllm_ironwood.plugin.config.sizes import KEY as SIZES_KEY
from vllm_ironwood.plugin.config.sizes import Sizes
from vllm_ironwood.specs.deployment import Precision
from vllm_ironwood.specs.kernel_choice import KernelChoice, KernelsName
from vllm_ironwood.specs.layout import Layout

KEYS = ("compile_cache", "kernels", "precision", "sharding", "state_slots", "placement", SIZES_KEY)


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
        return cls.read(config.additional_config, is_float32=is_float32, caches_prefixes=caches_prefixes)

    @classmethod
    def read(cls, additional_config: Any, *, is_float32: bool, caches_prefixes: bool) -> "Settings":
        given = _section(additional_config, "", KEYS)
        precision = _choice(given, "precision", get_args(Precision))
        if is_float32:
            if precision not in (None, "checkpoint"):
                raise ValueError(
                    f'--dtype float32 rounds nothing to FP8; remove it, or remove "precision": "{precision}".'
                )
            precision = "checkpoint"
        sizes, strategy = Sizes(**given[SIZES_KEY]), _strategy(given)
        kernels = KernelChoice.read(given.get("kernels", {}))
        if kernels.kernels == "interpret" and "compile_cache" in given:
            raise ValueError('Interpreted programs cannot be stored; remove "compile_cache" or "kernels".')
        folder = cache_folder(given.get("compile_cache", str(Path(envs.VLLM_CACHE_ROOT, "ironwood"))))
        slots = given.get("state_slots")
        if "state_slots" in given and (type(slots) is not int or slots < 1):
            raise ValueError(f'"state_slots" must be a whole number above a rank\'s --max-num-seqs, not {slots!r}.')
        if slots and not caches_prefixes:
            raise ValueError(
                'Only prefix caching uses spare slots; remove "state_slots" or --no-enable-prefix-caching.'
            )
        placement = _choice(given, "placement", ("prefix", "round_robin")) or "prefix"
        layout, dp_attention = sizes.layout(strategy), bool(strategy.get("enable_dp_attention"))
        return cls(sizes, layout, dp_attention, kernels, precision, folder, placement, slots)

    @property
    def kernels(self) -> KernelsName | None:
        return self.kernel_choice.kernels


def given_settings(config: VllmConfig) -> dict[str, Any]:
    """--additional-config as the user typed it."""
    return {key: value for key, value in config.additional_config.items() if key != SIZES_KEY}


def cache_folder(name: Any) -> Path:
    """It need not exist yet."""
    if not isinstance(name, str) or not name or re.match(r"\w+:/", name) or Path(name).expanduser().is_file():
        raise ValueError(f"Cannot keep compiled programs in {name!r}; name a folder. A bucket must be mounted first.")
    return Path(name).expanduser()


def _strategy(given: dict[str, Any]) -> dict[str, Any]:
    sharding = _section(given.get("sharding", {}), "sharding", ("sharding_strategy",))
    keys = ("enable_dp_attention", "attn_dp_size")
    strategy = _section(sharding.get("sharding_strategy", {}), "sharding_strategy", keys)
    _choice(strategy, "enable_dp_attention", (True, False))
    return strategy


def _section(value: Any, name: str, keys: tuple[str, ...]) -> dict[str, Any]:
    where = f"{name!r} in --additional-config" if name else "--additional-config"
    known = ", ".join(key for key in keys if key != SIZES_KEY)
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a JSON object, with any of the keys {known}.")
    if unknown := [key for key in value if key not in keys]:
        raise ValueError(f"Unknown key {unknown[0]!r} in {where}; the keys are {known}.")
    return value


def _choice(section: dict[str, Any], key: str, choices: tuple) -> Any:
    if key in section and section[key] not in choices:
        allowed = ", ".join(map(str, choices))
        raise ValueError(f"Unknown value {section[key]!r} for {key!r} in --additional-config; choose from {allowed}.")
    return section.get(key)
