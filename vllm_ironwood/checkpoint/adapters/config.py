"""adapter_config.json: each module's rank and scale, and whether the adapter is plain LoRA at all."""

import json
import math
from dataclasses import dataclass
from typing import Any

import regex

CONFIG_FILE = "adapter_config.json"
MERGE = "merge it into the model with PEFT's merge_and_unload(), and serve what save_pretrained() then writes"
SAVE_AGAIN = "save the adapter again with PEFT's save_pretrained()"
MATCH_SECONDS = 1  # a pattern that backtracks without end would stop the engine

READ = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"}
# They describe the training, or choose the modules, which the tensors' names give as well.
HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("lora_dropout", "fan_in_fan_out", "megatron_config", "megatron_core", "runtime_config", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
}
# Any other key that is set is refused too: PEFT adds each new variant under a key that is off by default.
VARIANTS = {
    "use_dora": "DoRA",
    "bias": "trained biases",
    "lora_bias": "trained biases",
    "modules_to_save": "whole copies of modules",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "updates to bare parameters, such as the routed experts",
    "alora_invocation_tokens": "Activated LoRA",
    "layer_replication": "repeated layers",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "monteclora_config": "MonteCLoRA",
    "kasa_config": "KaSA",
}
CANNOT_MERGE = {"alora_invocation_tokens", "layer_replication", "use_qalora", "arrow_config"}
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # the others rewrite the base weights


@dataclass(frozen=True)
class ByModule:
    """A number that patterns may change for some modules. As in PEFT, the first that matches a name's end decides."""

    default: float
    patterns: list[tuple[regex.Pattern, float]]

    def of(self, module: str) -> float:
        try:
            matches = (own for pattern, own in self.patterns if pattern.match(module, timeout=MATCH_SECONDS))
            return next(matches, self.default)
        except TimeoutError:
            raise ValueError("rank_pattern or alpha_pattern takes too long to match; name modules plainly.") from None


@dataclass(frozen=True)
class AdapterConfig:
    ranks: ByModule
    alphas: ByModule
    is_rank_stabilised: bool

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        """`module` is a name in the model that was trained."""
        rank = int(self.ranks.of(module))
        return rank, self.alphas.of(module) / (math.sqrt(rank) if self.is_rank_stabilised else rank)


def parse_config(content: bytes) -> AdapterConfig:
    try:
        given = json.loads(content)
    except (ValueError, RecursionError) as fault:
        raise ValueError(f"{CONFIG_FILE} is not JSON ({fault}); {SAVE_AGAIN}.") from None
    if not isinstance(given, dict):
        raise ValueError(f"{CONFIG_FILE} is not a JSON object; {SAVE_AGAIN}.")
    _refuse_variants(given)
    is_rank_stabilised = given.get("use_rslora") or False
    if not isinstance(is_rank_stabilised, bool):
        raise _bad_value("use_rslora", is_rank_stabilised, "true or false")
    ranks = _by_module(given, "r", "rank_pattern")
    alphas = _by_module(given, "lora_alpha", "alpha_pattern")
    for rank in ranks.default, *(own for _, own in ranks.patterns):
        if rank < 1 or rank % 1:
            raise _bad_value("a rank", rank, "a whole number from 1")
    return AdapterConfig(ranks, alphas, is_rank_stabilised)


def _refuse_variants(given: dict[str, Any]) -> None:
    if (kind := given.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"Its peft_type is {kind!r:.80}, and only LORA is served; {MERGE}.")
    for key, value in given.items():
        if value and value != "none" and key not in READ | HARMLESS:
            meaning = VARIANTS.get(key, "something that we do not know")
            remedy = "train it without, since PEFT cannot merge it either" if key in CANNOT_MERGE else MERGE
            raise ValueError(f"It asks for {meaning} ({key:.80}: {value!r:.200}), which is not served; {remedy}.")
    if (init := given.get("init_lora_weights") or False) not in PLAIN_INITS:
        raise ValueError(
            f"It was trained on base weights that init_lora_weights {init!r:.80} had changed; save it with "
            f"path_initial_model_for_weight_conversion, or {MERGE}."
        )


def _by_module(given: dict[str, Any], key: str, pattern_key: str) -> ByModule:
    patterns = given.get(pattern_key) or {}
    if not isinstance(patterns, dict):
        raise _bad_value(pattern_key, patterns, "an object")
    try:
        compiled = [(regex.compile(rf"(.*\.)?({own})$"), _number(pattern_key, patterns[own])) for own in patterns]
    except regex.error as fault:
        raise ValueError(f"A key of {pattern_key} is no regular expression ({fault}); {SAVE_AGAIN}.") from None
    return ByModule(_number(key, given.get(key)), compiled)


def _number(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 2**63:
        raise _bad_value(key, value, "a number")
    return value


def _bad_value(key: str, value: Any, wanted: str) -> ValueError:
    return ValueError(f"{CONFIG_FILE} gives {value!r:.80} for {key}, which must be {wanted}; {SAVE_AGAIN}.")
