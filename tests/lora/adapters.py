"""Random adapters that PEFT makes and saves, and PEFT as the judge of what they compute."""

import copy
import itertools
import json
from dataclasses import dataclass, replace
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from tests.engines import Engine, assert_right
from tests.oracle import Checkpoint

EVERY_PROJECTION = r".*\.(self_attn\.[qkvo]_proj|linear_attn\.(in|out)_proj.*|(gate|up|down)_proj|shared_expert_gate)"
WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"

_ids = itertools.count(1)


@dataclass(frozen=True)
class Tuned:
    """A model with an adapter, or with none."""

    oracle: Checkpoint
    request: LoRARequest | None = None

    @property
    def folder(self):
        return Path(self.request.lora_path)


def write_adapter(checkpoint, folder, *, seed, **settings):
    """Each update is about a third as large as its weight's own result."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": EVERY_PROJECTION} | settings)
    model = peft.get_peft_model(copy.deepcopy(checkpoint.model), config).eval()
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            size = layer.base_layer.weight.std() * (layer.in_features / layer.r["default"]) ** 0.5
            torch.nn.init.normal_(layer.lora_B["default"].weight, std=0.5 * size.item() / layer.scaling["default"])
    model.save_pretrained(folder, save_embedding_layers=False)
    return Tuned(replace(checkpoint, model=model), new_request(folder))


def new_request(folder):
    return LoRARequest(Path(folder).name, next(_ids), str(folder))


def rewrite(source, folder, *, tensors=lambda stored: stored, **config):
    """A copy of an adapter's folder, with changes."""
    folder.mkdir(exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(json.loads((source / CONFIG).read_text()) | config))
    stored = tensors({name: tensor.clone() for name, tensor in load_file(source / WEIGHTS).items()})
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, folder / WEIGHTS)
    return folder


class LoraEngine(Engine):
    def __init__(self, folder, **flags):
        super().__init__(folder, **{"enable_lora": True, "max_loras": 2, "max_lora_rank": 8} | flags)

    def add(self, prompt, params, lora_request=None):
        request_id = f"lora-{next(_ids)}"
        params.output_kind = RequestOutputKind.FINAL_ONLY
        self.llm.add_request(request_id, {"prompt_token_ids": prompt}, params, lora_request=lora_request)
        return request_id

    def check(self, *cases):
        """Run (prompt, params, tuned) together, and compare each with its own model."""
        outputs = self.generate(*((prompt, params, tuned.request) for prompt, params, tuned in cases))
        for (_, params, tuned), output in zip(cases, outputs, strict=True):
            assert len(output.outputs[0].token_ids) == params.max_tokens
            assert_right(tuned.oracle, [output])
        return outputs
