"""The commands of vLLM's recipe for Qwen3.5 and of Qwen's model cards start unchanged, or name what is missing."""

import json
import shlex

import pytest

from tests.deployments import WITH_TOWER, config_folder, deploy
from tests.flagship import NVFP4_CONFIG
from tests.multimodal import write_processor_configs
from tests.oracle import conditional_generation
from tests.slices import describe_slice
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.deployment import size_pools
from vllm_ironwood.plugin.config.settings import Settings
from vllm_ironwood.specs.flagship import FLAGSHIP_CONFIG, VISION_CONFIG

SIZES_35B = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "layer_types": FLAGSHIP_CONFIG["layer_types"][:40],
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
CHECKPOINTS = {
    "397B": conditional_generation(FLAGSHIP_CONFIG) | {"vision_config": VISION_CONFIG},
    "397B-FP8": WITH_TOWER,
    "397B-NVFP4": WITH_TOWER | {"quantization_config": NVFP4_CONFIG},
    "35B": conditional_generation(FLAGSHIP_CONFIG | SIZES_35B)
    | {"vision_config": VISION_CONFIG | {"out_hidden_size": 2048}},
}
ROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "yarn", "rope_theta": 10000000}
ROPE |= {"partial_rotary_factor": 0.25, "factor": 4.0, "original_max_position_embeddings": 262144}

CARD = "--port 8000 --tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3"
CACHED = "--reasoning-parser qwen3 --enable-prefix-caching"
TEXT = f"--enable-expert-parallel --language-model-only {CACHED}"
MULTIMODAL = f"-dp 8 --enable-expert-parallel --mm-encoder-tp-mode data --mm-processor-cache-type shm {CACHED}"
TOOLS = "--enable-auto-tool-choice --tool-call-parser qwen3_coder"
MTP = """--speculative-config '{"method": "%s", "num_speculative_tokens": %d}'"""
YARN = f"--hf-overrides '{json.dumps({'text_config': {'rope_parameters': ROPE}})}' --max-model-len 1010000"
LONG_VIDEO = """'{"videos_kwargs": {"size": {"longest_edge": 469762048, "shortest_edge": 4096}}}'"""


@pytest.fixture
def start(tmp_path):
    def start(checkpoint, flags):
        write_processor_configs(tmp_path, image_pixels=16777216, video_pixels=25165824)
        config = serve_config(config_folder(tmp_path, CHECKPOINTS[checkpoint]), shlex.split(flags))
        deployment, _ = deploy(config, describe_slice())
        size_pools(config, deployment, on_tpu=True)
        return deployment.devices, list(Settings.of(config).sizes.hints)

    return start


@pytest.mark.parametrize(
    ("checkpoint", "flags", "hints"),
    [
        ("397B-FP8", f"-dp 8 {TEXT}", ""),
        ("397B-FP8", MULTIMODAL, "--mm-processor-cache-type --mm-encoder-tp-mode"),
        ("397B-FP8", f"{MULTIMODAL} {TOOLS}", "--mm-processor-cache-type --mm-encoder-tp-mode"),
        ("397B-FP8", f"--tensor-parallel-size 8 {CACHED}", ""),
        ("397B-FP8", f"--tensor-parallel-size 8 {MTP % ('mtp', 1)} --reasoning-parser qwen3", ""),
        ("397B-FP8", f"""{CARD} --default-chat-template-kwargs '{{"enable_thinking": false}}'""", ""),
        ("397B-FP8", f"{CARD} --max-cudagraph-capture-size 256", "--max-cudagraph-capture-size"),
        ("397B-FP8", f"{CARD} --trust-remote-code {MTP.replace('-config', '_config') % ('mtp', 3)}", ""),
        ("397B-FP8", f"{CARD} {TOOLS}", ""),
        ("397B-FP8", f"{CARD} {MTP % ('qwen3_next_mtp', 2)}", ""),
        ("397B-FP8", f"{CARD} --language-model-only", ""),
        ("397B-FP8", f"""{CARD} --media-io-kwargs '{{"video": {{"num_frames": -1}}}}'""", ""),
        ("397B-FP8", f"--tensor-parallel-size 8 {YARN}", ""),
        ("397B-NVFP4", f"{CARD} --kv-cache-dtype fp8", ""),
        ("35B", CARD, ""),
        ("35B", f"{CARD} {MTP % ('mtp', 2)}", ""),
        ("35B", "--host 0.0.0.0 --port 8000", ""),
    ],
)
def test_a_published_command_starts_on_all_of_a_hosts_devices(start, checkpoint, flags, hints):
    assert start(checkpoint, flags) == (8, hints.split())


@pytest.mark.parametrize(
    ("checkpoint", "flags", "missing"),
    [
        ("397B", CARD, "does not fit.* GiB of weights"),
        ("397B", f"--tensor-parallel-size 8 {CACHED}", "does not fit.* GiB of weights"),
        ("397B-NVFP4", f"-dp 4 {TEXT}", "does not fit.*--max-num-seqs"),
        ("397B-FP8", f"-tp 2 {TEXT}", "does not fit.* GiB of weights"),
        ("397B-FP8", f"{CARD} --mm-processor-kwargs {LONG_VIDEO}", "videos of 229,376 tokens.* at most 16,384"),
    ],
)
def test_a_published_command_that_cannot_start_names_what_is_missing(start, checkpoint, flags, missing):
    with pytest.raises(ValueError, match=missing):
        start(checkpoint, flags)
