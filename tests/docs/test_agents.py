"""The agents' command holds the requests that its page says it does. tests/server sends the page's requests."""

import json

import pytest

from tests.deployments import WITH_TOWER, config_folder, deploy
from tests.docs.pages import commands, read_page, table_under
from tests.multimodal import write_processor_configs
from tests.slices import describe_slice
from vllm_ironwood.cli.main import main
from vllm_ironwood.costs.memory import requests_that_fit
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.deployment import size_pools

PAGE = read_page("agents.md")
MODEL, *FLAGS = commands("vllm serve", PAGE)[0]
SIZE_FLAGS = ("--max-num-seqs", "--additional-config")
SIZES = {name: [int(cell.replace(",", "")) for cell in cells] for name, *cells in table_under("Sizes", PAGE)}


@pytest.fixture
def folder(tmp_path):
    assert MODEL == "Qwen/Qwen3.5-397B-A17B-FP8", "the plan is made from that model's config"
    write_processor_configs(tmp_path, image_pixels=16777216, video_pixels=25165824)
    return config_folder(tmp_path, WITH_TOWER)


def plan(folder, flags):
    config = serve_config(folder, flags)
    deployment, _ = deploy(config, describe_slice())
    return deployment, size_pools(config, deployment, on_tpu=True)


def sizes(deployment, memory):
    """The columns of the page's table. Each pool has a null entry."""
    cache_tokens = (memory.pages - 1) * deployment.paged.page_tokens
    requests = requests_that_fit(deployment, memory, tokens=100_000)
    return [deployment.max_num_seqs, memory.state_slots - 1, cache_tokens, requests]


def test_the_command_holds_all_its_requests_at_100k_tokens_with_room_to_grow(folder):
    deployment, memory = plan(folder, FLAGS)
    assert sizes(deployment, memory) == SIZES["The command above"]
    assert "can grow to 124,000 tokens" in PAGE
    assert requests_that_fit(deployment, memory, tokens=124_000) == deployment.total_seqs


def test_the_default_sizes_hold_what_the_table_says(folder):
    flags = list(FLAGS)
    for flag in SIZE_FLAGS:
        index = flags.index(flag)
        del flags[index : index + 2]
    assert sizes(*plan(folder, flags)) == SIZES["Default"]


def test_the_pages_plan_command_recommends_the_same_sizes(folder, capsys):
    ((_, *load),) = commands("ironwood plan", PAGE)
    assert main(["plan", folder, *load]) == 0
    recommended = capsys.readouterr().out.splitlines()[-1]
    max_num_seqs, state_slots, *_ = SIZES["The command above"]
    assert f"--data-parallel-size 8 --tensor-parallel-size 1 --max-num-seqs {max_num_seqs} " in recommended
    assert json.dumps({"state_slots": state_slots}) in recommended
