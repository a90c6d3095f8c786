"""What only the real server shows. Everything else is tested through the engine, which is quicker."""

import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest
import requests

from tests.oracle import FLOAT32_LIMIT
from tests.small import END_THINK, THINK, VOCAB
from vllm_ironwood.cli.demo import local_server, loopback

PIXEL = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def url(checkpoint, traces, log):
    flags = "-dp 2 --api-server-count 1 --dtype float32 --max-num-seqs 2 --max-num-batched-tokens 16".split()  # noqa: SIM905
    flags += ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}', "--block-size", "128"]
    flags += ["--language-model-only", "--max-cudagraph-capture-size", "256"]
    flags += ["--reasoning-parser", "qwen3", "--enable-return-routed-experts"]
    profiler = json.dumps({"profiler": "torch", "torch_profiler_dir": str(traces), "ignore_frontend": True})
    with local_server(checkpoint.folder, [*flags, "--profiler-config", profiler], log=log) as url:
        yield url


def post(url, route, **body):
    return loopback().post(f"{url}/{route}", json=body, timeout=300)


def series(url, name):
    text = loopback().get(f"{url}/metrics", timeout=30).text
    return list(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)))


def metric(url, name):
    return sum(series(url, name))


def test_the_summary_names_a_hint_for_other_hardware(url, log):
    assert re.findall(r"No effect here: +(\S+):", log.read_text()) == ["--max-cudagraph-capture-size"]


def test_bad_requests_get_400_while_a_good_one_goes_on(url, checkpoint):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": PIXEL}}]}]
    bad = [
        ("v1/chat/completions", {"messages": image}, "not a multimodal model"),
        ("v1/completions", {"prompt": [10**7]}, "vocabulary"),
        ("v1/completions", {"prompt": [1] * 5000}, "context length"),
        ("v1/completions", {"prompt": [1], "vllm_xargs": {"a": 1}}, "vllm_xargs"),
        ("v1/completions", {"prompt": [1], "top_k": 2**64, "stream": True}, "beyond 64 bits"),
        ("v1/completions", {"prompt": [1], "allowed_token_ids": [64], "bad_words": ["a"]}, "Every token is ruled out"),
        ("v1/completions", {"prompt": [1], "thinking_token_budget": -2, "stream": True}, "thinking_token_budget"),
        ("v1/completions", {"prompt": [1], "logprobs": 1, "logprob_token_ids": [VOCAB]}, "from 0 to 319"),
        ("v1/completions", {"prompt": [1], "logprobs": 1, "logprob_token_ids": [-1], "stream": True}, "from 0 to 319"),
        ("generative_scoring", {"query": [1], "items": [[2]], "label_token_ids": [VOCAB]}, "vocab"),
        ("v1/completions", {"prompt": [1], "routed_experts_prompt_start": 2}, "routed_experts_prompt_start"),
    ]
    good = {"prompt": [1, 2, 3], "max_tokens": 60, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    with ThreadPoolExecutor() as threads:
        running = threads.submit(post, url, "v1/completions", return_token_ids=True, **good)
        for route, body, message in bad:
            response = post(url, route, **body)
            assert (response.status_code, message in response.text) == (400, True), response.text
    (choice,) = running.result().json()["choices"]
    assert checkpoint.errors([1, 2, 3], choice["token_ids"], choice["logprobs"]["token_logprobs"]).max() < FLOAT32_LIMIT


def test_openais_client_gets_a_budget_named_logprobs_and_the_routing(url, checkpoint):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))
    extras = {"thinking_token_budget": 3, "logprob_token_ids": [7, 300], "return_token_ids": True}
    chat = client.chat.completions.create(
        model=str(checkpoint.folder),
        messages=[{"role": "user", "content": "<think>"}, {"role": "assistant", "content": "<think>"}],
        max_tokens=6,
        logprobs=True,
        logit_bias={END_THINK: -100, THINK: -100},
        seed=0,
        extra_body=extras
        | {"return_tokens_as_token_ids": True, "continue_final_message": True, "add_generation_prompt": False},
    )
    (choice,) = chat.choices
    assert choice.token_ids.index(END_THINK) == 3
    true = checkpoint.logprobs(chat.prompt_token_ids, choice.token_ids)
    for position, expected in zip(choice.logprobs.content, true, strict=True):
        scores = {int(top.token.removeprefix("token_id:")): top.logprob for top in position.top_logprobs}
        assert scores.keys() >= {7, 300}
        np.testing.assert_allclose(list(scores.values()), expected[list(scores)], atol=FLOAT32_LIMIT)
    routing = np.load(io.BytesIO(base64.b64decode(choice.routed_experts)))
    assert len(routing) == chat.usage.total_tokens - 1
    checkpoint.assert_routed([*chat.prompt_token_ids, *choice.token_ids[:-1]], routing)


def test_anthropics_client_gets_its_budget(url, checkpoint):
    """The least budget is 1,024 tokens. The prompt has spent all but 4: the chat's own 13 tokens count too."""
    client = anthropic.Anthropic(
        base_url=url, api_key="none", http_client=anthropic.DefaultHttpxClient(trust_env=False)
    )
    with client.messages.stream(
        model=str(checkpoint.folder),
        messages=[{"role": "user", "content": "<think>" + "a" * 1007}],
        thinking={"type": "enabled", "budget_tokens": 1024},
        max_tokens=1030,
        stop_sequences=["</think>"],
        extra_body={"temperature": 0},
    ) as stream:
        message = stream.get_final_message()
    assert (message.content[0].type, message.usage.output_tokens) == ("thinking", 4 + 1)


def test_generative_scoring_gives_the_first_labels_share(url, checkpoint):
    response = post(url, "generative_scoring", query=[1, 2], items=[[3], [4, 5]], label_token_ids=[7, 300])
    for item, tokens in zip(response.json()["data"], ([1, 2, 3], [1, 2, 4, 5]), strict=True):
        yes, no = np.exp(checkpoint.logits(tokens)[-1, [7, 300]])
        assert item["score"] == pytest.approx(yes / (yes + no), abs=FLOAT32_LIMIT)


def test_metrics_count_all_ranks_and_a_client_that_hangs_up_ends_its_request(url):
    body = {"prompt": [1], "max_tokens": 4000, "ignore_eos": True, "stream": True}
    streams = [loopback().post(f"{url}/v1/completions", json=body, stream=True, timeout=300) for _ in range(4)]
    lines = [stream.iter_lines() for stream in streams]
    for _ in range(10):
        assert all(next(line) is not None for line in lines)
    assert metric(url, "num_requests_running") == 4
    assert metric(url, "kv_cache_usage_perc") > 0
    assert series(url, "ironwood_rank_requests_running") == [2, 2]
    assert min(series(url, "ironwood_rank_pages_used") + series(url, "ironwood_rank_state_slots_used")) >= 2
    for stream in streams:
        stream.close()
    assert post(url, "v1/completions", prompt=[1], max_tokens=20, ignore_eos=True).ok
    assert metric(url, "num_requests_running") == 0


def test_the_log_and_the_cache_config_give_the_capacity_of_both_ranks(url, log):
    pages = 2 * (1 + metric(url, "ironwood_pages_per_rank"))  # vLLM counts the null page
    (logged,) = re.findall(r"KV cache size: ([\d,]+) tokens", log.read_text())
    labels = dict(re.findall(r'(\w+)="(\d+)"', loopback().get(f"{url}/metrics", timeout=30).text))
    assert int(labels["num_gpu_blocks"]) == pages
    assert int(labels["kv_cache_size_tokens"]) == int(logged.replace(",", "")) == pytest.approx(128 * pages, abs=2)


def test_a_pinned_prompt_hits_only_on_the_rank_that_cached_it(url):
    def hit(rank, **body):
        before = metric(url, "prefix_cache_hits_total")
        body |= {"prompt": [9] * 130, "max_tokens": 1}
        headers = {"X-data-parallel-rank": rank}
        loopback().post(f"{url}/v1/completions", json=body, headers=headers, timeout=300).raise_for_status()
        return metric(url, "prefix_cache_hits_total") - before

    assert [hit("1"), hit("1", n=2), hit("0", session_id="mine"), hit("0")] == [0, 256, 0, 128]
    with pytest.raises(requests.HTTPError) as refusal:
        hit("2", stream=True)
    assert (refusal.value.response.status_code, "from 0 to 1" in refusal.value.response.text) == (400, True)


def test_hits_and_drafts_of_all_ranks_reach_prometheus(url):
    names = "prefix_cache_hits_total", "spec_decode_num_drafts_total", "spec_decode_num_draft_tokens_total"
    before = [metric(url, name) for name in names]
    for _ in range(2):
        assert post(url, "v1/completions", prompt=[[5] * 130, [6] * 130], max_tokens=4, ignore_eos=True).ok
    hits, drafts, draft_tokens = (metric(url, name) - old for name, old in zip(names, before, strict=True))
    assert hits == 2 * 128
    assert draft_tokens == 2 * drafts
    assert drafts >= 4


def test_the_generating_health_check_passes(url):
    assert loopback().get(f"{url}/health_generate", timeout=300).status_code == 200


def test_the_profiler_routes_write_a_jax_trace_of_our_programs(url, traces):
    assert post(url, "start_profile").ok
    assert post(url, "v1/completions", prompt=[1], max_tokens=2).ok
    assert post(url, "stop_profile").ok
    (trace,) = traces.rglob("*.xplane.pb")
    assert b"forward_16" in trace.read_bytes()
