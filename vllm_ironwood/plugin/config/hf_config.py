"""Reads config.json and `--hf-overrides` before vLLM does, and hands it the result.

transformers would let `rope_scaling` replace `rope_parameters`, and fill a missing key with another model's value.
vLLM would go by a stale `architectures`, and spend half a minute on the code of a model that we then refuse.
"""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.image_processing_auto import get_image_processor_config
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.transformers_utils.utils import maybe_model_redirect

from vllm_ironwood.log import logger
from vllm_ironwood.specs import ModelSpec, draft_fault, read_model, standard_config, text_of
from vllm_ironwood.specs.standard_config import Config


@dataclass(frozen=True)
class StandardConfig:
    """An `hf_overrides` function that replaces the config which vLLM has loaded. It is pickled for other processes."""

    config: Config
    given: Any  # the user's own overrides

    def __call__(self, loaded: PreTrainedConfig) -> PreTrainedConfig:
        config = _build(self.config)
        config.name_or_path = loaded.name_or_path
        is_draft = loaded.model_type.endswith("_mtp")
        return SpeculativeConfig.hf_config_override(config) if is_draft else config


def standardise(args: EngineArgs) -> ModelSpec:
    """Raise ValueError for a model that we cannot serve."""
    source = maybe_model_redirect(args.hf_config_path or args.model)
    try:
        saved, _ = PreTrainedConfig.get_config_dict(source, **hub_options(args))
    except OSError as error:
        raise ValueError(
            f"Cannot read the config of {source}; give a checkpoint's folder or its name on the hub, with config.json "
            f"in UTF-8 and no byte order mark. The cause: {error}"
        ) from None
    if not saved:
        raise ValueError(f"{source} has no config.json; give a checkpoint's folder, or its name on the hub.")

    def read_file(name: str) -> Config | None:
        places = dict.fromkeys((source, maybe_model_redirect(args.model)))
        return next(filter(None, (get_hf_file_to_dict(name, place, args.revision) for place in places)), None)

    given = args.hf_overrides.given if isinstance(args.hf_overrides, StandardConfig) else args.hf_overrides
    overrides = given
    if callable(given):
        before = standard_config(saved, read_file=read_file)
        overrides = _changes(_build(before).to_dict(), given(_build(before)).to_dict())
    config = standard_config(saved, overrides, read_file=read_file)
    model = read_model(config, with_vision="vision_config" in config and _serves_tower(args))
    if (args.speculative_config or args.spec_method) and (fault := draft_fault(config)):
        raise ValueError(f"vllm-ironwood cannot draft: {fault}; remove --speculative-config.")
    if model.attention.yarn and args.max_model_len:
        # vLLM does not count YaRN's factor, but accepts this key. We check the length ourselves.
        text_of(config).values["model_max_length"] = max(args.max_model_len, model.max_positions)
    args.hf_overrides = StandardConfig(config, given)
    return model


def hub_options(args: EngineArgs) -> dict[str, Any]:
    return {"revision": args.revision, "token": args.hf_token, "local_files_only": constants.HF_HUB_OFFLINE}


def max_mm_items(args: EngineArgs, kind: str) -> int | None:
    """The images or videos that --limit-mm-per-prompt allows, if it says."""
    limit = args.limit_mm_per_prompt.get(kind)
    return limit.get("count") if isinstance(limit, dict) else limit


def _build(config: Config) -> PreTrainedConfig:
    return CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))


def _changes(before: Config, after: Config) -> Config:
    """The overrides that turn one config into the other."""
    changes = {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}
    if "text_config" in before and changes.get("text_config"):
        changes["text_config"] = _changes(before["text_config"], after["text_config"])
    return changes


def _serves_tower(args: EngineArgs) -> bool:
    """Trainers often save no processor. Text is then served alone, unless a flag asks for more."""
    counts = [max_mm_items(args, kind) for kind in ("image", "video")]
    if args.language_model_only or counts == [0, 0]:
        return False
    # `ironwood compile` may be given a folder with only the config of a checkpoint that has its processor.
    folder = Path(args.model)
    is_config_only = folder.is_dir() and not args.model_weights and not any(folder.glob("*.safetensors"))
    if args.skip_tokenizer_init and is_config_only:
        return True
    if get_image_processor_config(maybe_model_redirect(args.model), **hub_options(args)):
        return True
    cause = "The checkpoint has no preprocessor_config.json"
    remedy = "copy it and video_preprocessor_config.json from the base model"
    if any(counts) or args.mm_processor_kwargs:
        raise ValueError(f"{cause}; {remedy}, or pass --language-model-only.")
    logger.warning(
        "%s, so only text is served, as with --language-model-only. For images and video, %s.", cause, remedy
    )
    args.language_model_only = True
    return False


def model_spec(config: VllmConfig) -> ModelSpec:
    """Raise ValueError for a model that we cannot serve as the flags ask."""
    flags = config.model_config
    model = read_model(flags.hf_config.to_dict(), with_vision=flags.supports_multimodal_inputs)
    check_length(flags.max_model_len, model)
    if model.vision and not config.scheduler_config.enable_chunked_prefill:
        raise ValueError(
            "Images and videos need chunked prefill; remove --no-enable-chunked-prefill, or pass --language-model-only."
        )
    return model


def check_length(max_model_len: int, model: ModelSpec) -> None:
    if max_model_len > model.max_positions:
        raise ValueError(f"The model has {model.max_positions:,} positions; lower --max-model-len to at most that.")
