"""Reads what a plan needs of a checkpoint, from a folder or the Hugging Face hub. No weights are fetched."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vllm_ironwood.checkpoint.files import find_contents
from vllm_ironwood.checkpoint.headers import StoredTensor
from vllm_ironwood.checkpoint.inventory import as_stored
from vllm_ironwood.checkpoint.storage import Folder
from vllm_ironwood.specs import EXPERTS, ModelSpec, as_the_flag_asks, draft_fault, read_model, standard_config, text_of
from vllm_ironwood.specs.quantization import MLP


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as `vllm serve` takes it
    model: ModelSpec
    dtype: str = "bfloat16"  # as config.json has it, as is the next
    state_dtype: str = "float32"
    draft_layers: int = 1  # that we can draft with
    quantization: str | None = None  # the flag, which `model` has followed

    @property
    def weights(self) -> str:
        """The format of most of them."""
        return str(self.model.quantization.kept.get(EXPERTS[0] if self.model.experts else MLP[0], "BF16"))


def read_checkpoint(
    name: str, *, with_vision: bool, with_draft: bool = False, quantization: str | None = None
) -> Checkpoint:
    """`name` may also be the path of a config.json."""
    if Path(name).name == "config.json" and Path(name).is_file():
        name = str(Path(name).parent)
    if (config := _read(name, "config.json")) is None:
        raise OSError(f"{name} has no config.json; give a checkpoint's folder, or its name on the Hugging Face hub.")
    config = standard_config(config, read_file=partial(_read, name))
    tensors = _tensors_in(Path(name))
    if tensors and not any(Path(name, file).exists() for file in ("preprocessor_config.json", "processor_config.json")):
        with_vision = False  # the server then serves text
    model = read_model(config, with_vision=with_vision and "vision_config" in config)
    if tensors:
        model = as_stored(model, tensors, with_draft=with_draft)
    return Checkpoint(
        name,
        as_the_flag_asks(model, quantization),
        dtype=config.get("dtype") or "",
        state_dtype=text_of(config).string("mamba_ssm_dtype", "float32"),
        draft_layers=0 if draft_fault(config) else 1,
        quantization=quantization,
    )


def _tensors_in(folder: Path) -> dict[str, StoredTensor]:
    """The headers have the last word on formats. A plan does without them, unless a folder holds all the weights."""
    try:
        return find_contents(Folder(folder)).tensors if folder.is_dir() else {}
    except ValueError:
        return {}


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
