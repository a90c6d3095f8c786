"""The config of Qwen3.5-397B-A17B, for benchmarks and tests that need no weights."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig

from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.specs.flagship import FLAGSHIP_CONFIG, FP8_CONFIG

FAST = "--additional-config.precision fast"  # the precision of the published bounds for whole programs
# The `quantization_config` of NVIDIA's and AMD's 4-bit checkpoints, in short. They quantise the routed experts alone.
_NOT_EXPERTS = ["lm_head", "*.linear_attn", "*.self_attn", "*.shared_expert", "mtp"]
NVFP4_CONFIG = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": _NOT_EXPERTS}
MXFP4_CONFIG = {
    "quant_method": "quark",
    "global_quant_config": {
        "weight": {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    },
    "exclude": _NOT_EXPERTS,
    "export": {"kv_cache_group": []},
}


def flagship_config(*, fp8: bool = True) -> dict[str, Any]:
    return FLAGSHIP_CONFIG | ({"quantization_config": FP8_CONFIG} if fp8 else {})


def serve_flagship(flags: Sequence[str]) -> VllmConfig:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(flagship_config()))
        return serve_config(folder, flags)
