"""What the flags and the config come to, before any weight is read."""

import json
import re
import shlex
import subprocess
import sys

import jax
import pytest
from vllm import AsyncEngineArgs, EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.deployments import WITH_TOWER, config_folder, deploy
from tests.flagship import flagship_config
from tests.slices import describe_slice
from tests.small import small_config
from vllm_ironwood import plugin
from vllm_ironwood.plugin.config.arguments import adapt_arguments
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.deployment import size_pools
from vllm_ironwood.plugin.config.devices import check_free_memory, find_devices
from vllm_ironwood.plugin.config.sizes import Sizes
from vllm_ironwood.plugin.config.summary import summarise
from vllm_ironwood.plugin.platform import IronwoodPlatform
from vllm_ironwood.specs.flagship import FP8_CONFIG

DP_ATTENTION = """--additional-config '{"sharding": {"sharding_strategy": {"enable_dp_attention": true%s}}}'"""


@pytest.fixture
def start(tmp_path):
    def start(flags="", *, config=None, on_tpu=True):
        served = serve_config(config_folder(tmp_path, config or flagship_config()), shlex.split(flags))
        deployment, _ = deploy(served, describe_slice() if on_tpu else jax.devices())
        return deployment, size_pools(served, deployment, on_tpu=on_tpu)

    return start


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "-dp 8 --enable-expert-parallel",
        "-dp 8 -dpl 8 --distributed-executor-backend mp",
        "-tp 8 " + DP_ATTENTION % "",
        "-dp 2 -tp 4 " + DP_ATTENTION % "",
    ],
)
def test_each_spelling_of_one_host_gives_eight_ranks_with_our_defaults(start, flags):
    deployment, memory = start(flags)
    assert (deployment.ranks, deployment.max_num_seqs, deployment.max_tokens) == (8, 64, 1024)
    assert (deployment.kernels, deployment.precision) == ("pallas", "balanced")
    assert (memory.pages - 1) * 256 >= 262144


def test_the_published_recipe_starts_unchanged_and_holds_512_requests(start):
    deployment, memory = start(
        "--tensor-parallel-size=8 --kv-cache-dtype=fp8 --max-model-len=9216 --gpu-memory-utilization=0.9 "
        "--max-num-seqs=64 --max-num-batched-tokens=1024 --no-enable-prefix-caching --enable-expert-parallel "
        "--language-model-only --enable-auto-tool-choice --tool-call-parser=qwen3_coder --reasoning-parser=qwen3 "
        """'--limit-mm-per-prompt={"image": 0, "video": 0}' --block-size=256 """ + DP_ATTENTION % ""
    )
    assert deployment.ranks * min(memory.state_slots - 1, (memory.pages - 1) * 256 // 9216) == 512
    assert 0 <= 0.9 * deployment.chip.hbm_bytes - memory.total_bytes < memory.page_bytes
    summary = summarise(deployment, memory, hardware="TPU7x", reason="")
    assert all(text in summary for text in ("prefix caching is off", "cached in FP8", "activations rounded to FP8"))


@pytest.mark.parametrize("drafts", ["", "--spec-method mtp --spec-tokens 3"])
def test_with_caching_and_the_tower_512_requests_fit_beside_half_as_many_states_again(start, drafts):
    deployment, memory = start(f"--kv-cache-dtype fp8 --max-model-len 9216 {drafts}", config=WITH_TOWER)
    assert deployment.patch_buckets[-1] * 16 * 16 == 2**24
    assert (memory.pages - 1) * 256 >= deployment.max_num_seqs * (9216 + 256)
    assert memory.state_slots - 1 == 96
    assert start("-dp 8 --additional-config.state_slots 70")[1].state_slots == 71


@pytest.mark.parametrize("drafts", ["", "--spec-method mtp --spec-tokens 3"])
def test_a_million_tokens_fit_with_yarn_and_fp8_pages(start, tmp_path, drafts):
    rope = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 262144}
    overrides = json.dumps({"text_config": {"rope_parameters": rope}})
    config = WITH_TOWER
    flags = f"--hf-overrides '{overrides}' --kv-cache-dtype fp8 --max-model-len 1010000 {drafts}"
    deployment, memory = start(flags, config=config)
    assert deployment.model.attention.yarn.factor == 4
    assert min(memory.pages - 1, deployment.page_table_columns) * 256 >= 1010000
    assert memory.state_slots > deployment.max_num_seqs + 2
    assert serve_config(str(tmp_path), shlex.split(flags)).model_config.max_model_len == 1010000
    with pytest.raises(ValueError, match="The model has 1,048,576 positions"):
        start(f"--hf-overrides '{overrides}' --max-model-len 1100000", config=config)


@pytest.mark.parametrize("on_tpu", [True, False])
def test_the_longest_request_changes_no_shape(start, on_tpu):
    assert start("--max-model-len 100", on_tpu=on_tpu) == start("--max-model-len 30000", on_tpu=on_tpu)


def test_offline_defaults_are_ours_and_a_choice_equal_to_vllms_default_is_kept(tmp_path):
    def limits(**flags):
        config = EngineArgs(model=config_folder(tmp_path, small_config()), **flags).create_engine_config()
        assert config.cache_config.enable_prefix_caching
        deployment, _ = deploy(config, jax.devices())
        return deployment.max_num_seqs, deployment.max_tokens

    assert limits() == (64, 1024)
    assert limits(max_num_seqs=256, max_num_batched_tokens=8192) == (256, 8192)
    assert limits(max_num_batched_tokens=32) == (32, 32)


def test_further_api_servers_accept_the_arguments_as_the_first_process_leaves_them(tmp_path):
    args = EngineArgs(model=config_folder(tmp_path, small_config()), data_parallel_size=4)
    first = deploy(args.create_engine_config(), jax.devices())
    assert args.eplb_config != EngineArgs(model=args.model).eplb_config
    assert deploy(args.create_engine_config(), jax.devices()) == first


def test_configuring_twice_changes_nothing(tmp_path):
    config = serve_config(config_folder(tmp_path, small_config()), ["-dp", "4"])
    first = deploy(config, jax.devices())
    IronwoodPlatform.check_and_update_config(config)
    assert deploy(config, jax.devices()) == first
    assert (first[0].ranks, config.parallel_config.world_size_across_dp) == (4, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-dp 6", "Cannot split 512 experts over 6 devices"),
        ("-dp 16", "Cannot make 16 ranks of 1 from 8 devices"),
        ("-dp 4", r"does not fit. Each device needs [\d.]+ GiB of weights \+ .* = [\d.]+ GiB, and may use 87.17 GiB"),
        ("-dp 8 --max-num-seqs 256", "does not fit.*259 state slots"),
        ("-dp 8 --num-gpu-blocks-override 10", "needs a pool of 1,025 pages, and a rank has 10"),
        ("--enable-lora --max-expert-lora-rank 8", "Remove --max-expert-lora-rank: .* merge any other"),
        ("--prefix-cache-retention-interval 512", "Remove --prefix-cache-retention-interval"),
        ("-dp 8 --additional-config.state_slots 64", "above a rank's --max-num-seqs, which is 64"),
        ("--additional-config.state_slots 99 --no-enable-prefix-caching", "prefix caching uses spare state slots"),
        ("--additional-config.compile_cache gs://bucket/programs", "A bucket must be mounted"),
        ("""--speculative-config '{"method": "mtp"}'""", "num_speculative_tokens None; use 1 to 5"),
        ("--spec-method mtp --spec-tokens 6", "num_speculative_tokens 6; use 1 to 5"),
        ("--spec-method ngram --spec-tokens 2", "lacks the speculative method 'ngram'"),
        ("--spec-method mtp --spec-tokens 2 --spec-model other/model", "Remove --spec-model"),
        ("--speculative-config.model other/model", "Remove 'model' from --speculative-config"),
        ("--speculative-config.drafts 3", "Remove 'drafts' from --speculative-config: vLLM has no such key"),
        ("--spec-method mtp --spec-tokens 5 --replayssm-buffer-len 8", "need --replayssm-buffer-len 16"),
        ("--max-model-len 1010000", "262,144 positions; lower --max-model-len"),
        ("-pp 2", "Remove --pipeline-parallel-size"),
        ("--return-sampling-mask", "Remove --return-sampling-mask"),
        ("--kv-offloading-size 0", "give the GiB of host memory"),
        ("--kv-offloading-size 4 --no-enable-prefix-caching", "Only cached prefixes are offloaded"),
        ("--kv-offloading-size 4 --kv-offloading-backend lmcache", "Remove --kv-offloading-backend"),
        ("--kv-offloading-size 4 --nnodes 2", "only on a server of one host"),
        ("--cpu-offload-gb 4", "Remove --cpu-offload-gb: .* weights stay"),
        ("--enable-prefill-hold --prefill-schedule-interval 2", "Remove --enable-prefill-hold or --prefill-sch"),
        ("--no-enable-prefill-hold --prefill-hold-max-wait 2", "hold is off; remove --prefill-hold-max-wait"),
        ("--prefill-schedule-interval 2 --prefill-hold-ttft-weight 2", "off; remove --prefill-hold-ttft-weight"),
        ("-dp 4 -pcp 8", "size 8 splits a prompt .* has 4; make --data-parallel-size a multiple"),
        ("-dp 2 -pcp 0", "--prefill-context-parallel-size cannot be 0"),
        ("--async-scheduling-depth 3", "Remove --async-scheduling-depth"),
        ("--mm-encoder-fp8-scale-save-every-wrap", "Remove --mm-encoder-fp8-scale-save-every-wrap"),
        ("-dp 8 --max-num-active-seqs 65", "A rank holds 64 requests; lower --max-num-active-seqs"),
        ("--attention-config.use_non_causal true", "Remove 'use_non_causal' from --attention-config"),
        ("-cc.cache_dir /programs", "Remove 'cache_dir' from --compilation-config: .*compile_cache"),
        ("--profiler-config.profiler cuda", "lacks the profiler 'cuda'"),
        ("--grpc", "Remove --grpc"),
        ("--lora-modules a=b", "remove --lora-modules, or pass --enable-lora"),
        ("--load-format npcache", "use auto, safetensors, runai_streamer, dummy"),
        ("--model-loader-extra-config.concurrency 4", "Remove --model-loader-extra-config: .* RUNAI_STREAMER_"),
        ("--quantization torchao", "Cannot load the quantisation 'torchao'"),
        ("--dtype float16", "float16"),
        ("--kv-cache-dtype fp8_e5m2", "choose from auto, bfloat16, fp8"),
        ("--kv-cache-dtype turboquant_5bit", "choose from auto, .*turboquant_2p5bit"),
        ("--kv-cache-dtype bfloat16 --dtype float32", "bfloat16"),
        ("--enable-logging-iteration-details", "Remove --enable-logging-iteration-details"),
        ("--block-size 16", "choose from 128, 256"),
        ("--replayssm-buffer-len 33", "choose from 1 to 32"),
        ("--max-logprobs -1", "use 0 to 128"),
        ("""--additional-config '{"kernel": "pallas"}'""", "Unknown key 'kernel' .* kernels, precision, sharding"),
        ("""--additional-config '{"kernels": "fast"}'""", "choose from pallas, reference, interpret"),
        ("""--additional-config '{"kernels": "interpret"}'""", 'cannot run on a TPU; use "pallas"'),
        ("""--additional-config '{"sharding": []}'""", "'sharding' in --additional-config must be a JSON object"),
        ("""--additional-config '{"placement": null}'""", "Unknown value None .* choose from prefix, round_robin"),
        ("""--additional-config '{"state_slots": true}'""", "must be a whole number .* not True"),
        (DP_ATTENTION % ', "attn_dp_size": "2"', "a divisor of --tensor-parallel-size, which is 1"),
        ("""--additional-config '{"sharding": {"strategy": {}}}'""", "Unknown key 'strategy' in 'sharding'"),
        ("""--additional-config '{"precision": "fast"}' --dtype float32""", "rounds nothing to FP8"),
        ("""--additional-config '{"precision": "balanced"}' --dtype float32""", "rounds nothing to FP8"),
    ],
)
def test_a_flag_that_cannot_be_honoured_stops_the_start_with_the_remedy(start, flags, message):
    with pytest.raises(ValueError, match=message):
        start(flags)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["LlamaForCausalLM"], "model_type": "llama"}, "LlamaForCausalLM is not in it"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, "Cannot load the quantisation"),
        ({"quantization_config": {"quant_method": "novel"}}, "Cannot load the quantisation 'novel'"),
        ({"quantization_config": FP8_CONFIG | {"weight_block_size": [1, 128]}}, "128 x 128 blocks"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"layer_types": ["full_attention", "linear_attention"] * 2}, "Cannot serve these layer_types"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(start, changes, message):
    with pytest.raises(ValueError, match=message):
        start(config=small_config() | changes)


def test_one_device_of_a_tpu_can_be_asked_for(start):
    assert start(DP_ATTENTION % ', "attn_dp_size": 1', config=small_config())[0].ranks == 1


def test_a_tpu_host_does_not_fall_back_to_its_cpu(monkeypatch):
    monkeypatch.setattr("vllm_ironwood.plugin.config.devices.num_available_tpu_chips_and_device_id", lambda: (4, None))
    assert len(find_devices(8)) == 8  # JAX_PLATFORMS asks for it
    monkeypatch.delenv("JAX_PLATFORMS")
    with pytest.raises(ValueError, match="4 TPU chips, and JAX cannot use them"):
        find_devices(8)


def test_configuring_starts_no_jax_backend_which_would_take_the_tpu_from_the_engine(tmp_path):
    script = """
import sys
from jax._src.xla_bridge import backends_are_initialized
from vllm_ironwood.plugin.config import command_line
from vllm_ironwood.plugin.config import model_classes
from vllm_ironwood.plugin.server import sampling_params
command_line.serve_config(sys.argv[1], [])
assert not backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script, config_folder(tmp_path, small_config())], check=True)


def test_a_device_with_less_free_memory_than_planned_stops_the_start(start):
    _, memory = start()

    class Device:
        def __init__(self, in_use):
            self.memory_stats = lambda: {"bytes_limit": memory.total_bytes, "bytes_in_use": in_use}

    check_free_memory([Device(0)], memory)
    with pytest.raises(ValueError, match=re.escape("lower --gpu-memory-utilization")):
        check_free_memory([Device(0), Device(1)], memory)


@pytest.mark.parametrize(
    ("variable", "installed", "active"),
    [
        ("other,ironwood", [], True),
        ("other", ["libtpu"], False),
        (None, ["libtpu"], True),
        (None, ["libtpu", "tpu_inference"], False),
        (None, [], False),
    ],
)
def test_the_plugin_activates_when_chosen_or_when_nothing_else_claims_the_tpu(monkeypatch, variable, installed, active):
    monkeypatch.setenv("VLLM_PLUGINS", variable) if variable else monkeypatch.delenv("VLLM_PLUGINS")
    monkeypatch.setattr(plugin, "find_spec", lambda name: name if name in installed else None)
    assert bool(plugin.activate()) == active


@pytest.mark.parametrize(
    ("saved", "typed", "expected"),
    [
        ("max-num-seqs: 8", [], (True, True)),
        ("enable-prefill-hold: false", [], (False, True)),
        ("enable_prefill_hold: no\r\nenable-prefix-caching: False", [], (False, False)),
        ("enable-prefill-hold: false", ["--enable-prefill-hold"], (True, True)),
    ],
)
def test_a_config_file_turns_off_what_is_on_by_default(tmp_path, monkeypatch, saved, typed, expected):
    """`vllm serve` reads the file with a parser that has none of the flags."""
    (tmp_path / "serve.yaml").write_text(saved)
    argv = ["serve", config_folder(tmp_path, small_config()), "--config", str(tmp_path / "serve.yaml"), *typed]
    monkeypatch.setattr(sys, "argv", ["vllm", *argv])
    parser = FlexibleArgumentParser()
    make_arg_parser(parser.add_subparsers().add_parser("serve"))
    command_line = parser.parse_args(argv)
    command_line.model = command_line.model_tag
    args = AsyncEngineArgs.from_cli_args(command_line)
    adapt_arguments(args, command_line, headless=False)
    assert (Sizes(**args.additional_config["_sizes"]).holds_prefills(8), args.enable_prefix_caching) == expected
