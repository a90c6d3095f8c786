"""Reads what a plan needs of a checkpoint, from a folder or the Hugging Face hub. No weights are fetched."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_ironwood.specs.config import read_model
from vllm_ironwood.specs.model import ModelSpec
from vllm_ironwood.specs.quantization import EXPERTS, MLP


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as `vllm serve` takes it
    model: ModelSpec
    dtype: str = "bfloat16"  # as config.json has it, as are the next two
    state_dtype: str = "float32"
    draft_layers: int = 1

    @property
    def weights(self) -> str:
        """The format of most of them."""
        quantization = self.model.quantization
        return str(quantization.kept.get(EXPERTS[0] if self.model.experts else MLP[0], "BF16"))


def read_checkpoint(name: str, *, with_vision: bool) -> Checkpoint:
    """`name` may also be the path of a config.json."""
    if Path(name).name == "config.json" and Path(name).is_file():
        name = str(Path(name).parent)
    if (config := _read(name, "config.json")) is None:
        raise OSError(f"{name} has no config.json; give a checkpoint's folder, or its name on the Hugging Face hub.")
    try:
        text = config.get("text_config", config)
        # ModelOpt may keep its whole configuration, or the table of a mixed one, in a file of its own.
        quantization = config.get("quantization_config") or text.get("quantization_config") or {}
        lacks_table = quantization.get("quant_algo") == "MIXED_PRECISION" and "quantized_layers" not in quantization
        if (not quantization or lacks_table) and (apart := _read(name, "hf_quant_config.json")):
            config |= {"quantization_config": {"quant_method": "modelopt"} | apart}
        return Checkpoint(
            name,
            read_model(config, with_vision=with_vision and "vision_config" in config),
            dtype=config.get("dtype") or text.get("dtype") or "",
            state_dtype=text.get("mamba_ssm_dtype") or "float32",
            draft_layers=text.get("mtp_num_hidden_layers", 1),
        )
    except KeyError as error:
        raise ValueError(f"The config.json of {name} lacks {error}; use the one that was published.") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(f"The config.json of {name} has a value of the wrong type ({error}); correct it.") from None


def _read(name: str, file: str) -> dict[str, Any] | None:
    path = Path(name, file) if Path(name).exists() else _download(name, file)
    if not path or not path.is_file():
        return None
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); fetch it again.") from None


def _download(name: str, file: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download  # slow to import, and a folder does not need it

    try:
        return Path(hf_hub_download(name, file))
    except errors.EntryNotFoundError as error:
        if file != "config.json" or not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        cause = "the hub cannot be reached"
    except (errors.HFValidationError, errors.HfHubHTTPError):
        cause = "the hub does not give it under that name"
    raise OSError(f"{name} is not a folder, and {cause}; check the name, or give a folder with its config.json.")
