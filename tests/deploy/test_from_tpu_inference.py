"""The page for tpu-inference's users, held to what the plugin does."""

import re
import shlex
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/from-tpu-inference.md").read_text()
PUBLISHED = shlex.split(
    "--tensor-parallel-size=8 --kv-cache-dtype=fp8 --max-model-len=9216 --gpu-memory-utilization=0.9 "
    "--max-num-seqs=64 --max-num-batched-tokens=1024 --no-enable-prefix-caching --enable-expert-parallel "
    "--language-model-only --enable-auto-tool-choice --tool-call-parser=qwen3_coder --reasoning-parser=qwen3 "
    """'--limit-mm-per-prompt={"image": 0, "video": 0}' --block-size=256 """
    """'--additional-config={"sharding": {"sharding_strategy": {"enable_dp_attention": true}}}'"""
)


def test_the_pages_command_is_the_published_one_and_holds_512_requests_of_full_length(serve):
    model, *flags = shlex.split(re.search(r"```sh\n.*?vllm serve (.*?)```", PAGE, re.S)[1].replace("\\\n", ""))
    assert flags == PUBLISHED
    _, config, deployment, memory = serve(model, *flags)
    assert (deployment.ranks, deployment.max_num_seqs, deployment.max_tokens) == (8, 64, 1024)
    assert (
        memory.pages - 1
    ) * deployment.paged.page_tokens >= deployment.max_num_seqs * config.model_config.max_model_len


def test_the_flags_that_other_versions_of_the_recipe_add_are_accepted(serve, tmp_path):
    added = f"--host=0.0.0.0 --port=8000 --tokenizer={tmp_path} --download-dir=/data --seed=42 --async-scheduling"
    _, _, deployment, _ = serve(
        "--model=Qwen/Qwen3.5-397B-A17B-FP8", *PUBLISHED, *added.split(), "--mamba-ssm-cache-dtype=bfloat16"
    )
    assert deployment.recurrent.state_dtype == "bfloat16"
