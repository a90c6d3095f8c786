"""What the API server refuses before vLLM reads a request. No engine is needed to see it."""

import json
from types import SimpleNamespace

import pytest
from fastapi import Request
from starlette.testclient import TestClient
from vllm.config import AuxOutputConfig
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.proxy import FOR_PREFILL, prefill_body
from vllm_ironwood.plugin.server.bodies import FIELDS
from vllm_ironwood.plugin.transfer.handover.params import Source

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
GENERATE = "/inference/v1/generate"
NAMED_TOOL = {"type": "function", "function": {"name": "f"}}
FLAT_TOOL = {"type": "function", "name": "f"}
TOKEN_IDS = {"kv_transfer_params": {"prompt_token_ids": [7, 8, 9]}}


def server(*flags, **aux_output):
    """vLLM's app, whose routes answer with the body that reached them."""

    async def echo(request: Request):
        return {"text": (await request.body()).decode()}

    app = build_app(make_arg_parser(FlexibleArgumentParser()).parse_args(list(flags)), ("generate",))
    app.state.vllm_config = SimpleNamespace(reasoning_config=None, aux_output_config=AuxOutputConfig(**aux_output))
    app.router.routes.clear()
    app.post("/{route:path}")(echo)
    client = TestClient(app)
    return lambda route, body: client.post(route, content=json.dumps(body))


@pytest.fixture(scope="module")
def post():
    return server("--root-path", "/behind")


@pytest.mark.parametrize("route", [*FIELDS, f"{CHAT}/render", f"/behind{CHAT}"])
def test_token_ids_in_kv_transfer_params_are_refused_on_every_route(post, route):
    response = post(route, TOKEN_IDS)
    assert (response.status_code, "--enable-prompt-token-ids" in response.text) == (400, True)


def test_routing_is_refused_in_a_stream_that_would_not_carry_it():
    post = server(enable_return_routed_experts=True)
    start = {"routed_experts_prompt_start": 3}
    assert "streams no routed experts" in post(CHAT, start | {"stream": True}).text
    assert post(CHAT, start).status_code == 200
    assert post(GENERATE, {"sampling_params": start, "stream": True}).status_code == 200


def test_the_operator_can_allow_token_ids_in_kv_transfer_params():
    assert json.loads(server("--enable-prompt-token-ids")(CHAT, TOKEN_IDS).json()["text"]) == TOKEN_IDS


@pytest.mark.parametrize("route", [*FIELDS, f"/behind{CHAT}"])
@pytest.mark.parametrize(
    "field",
    [
        {"top_k": 2**64},
        {"sampling_params": {"seed": -(2**63) - 1}},
        {"repetition_detection": {"min_count": 2**64}},
        {"request_id": "\ud800"},
    ],
    ids=ascii,
)
def test_a_value_that_cannot_reach_the_engine_gets_400_even_in_a_stream(post, route, field):
    response = post(route, field | {"stream": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, *field)


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        (CHAT, {"guided_json": {"type": "object"}}, "use structured_outputs"),
        (CHAT, {"watermarking": True}, "watermarking"),
        ("/v1/messages", {"thinking_token_budget": 0}, "does not apply thinking_token_budget"),
        (CHAT, {"structured_outputs": {"regex": "a", "disable_any_whitespace": True}}, "--structured-outputs-config"),
        (CHAT, {"structured_outputs": 1}, "must be a JSON object"),
        (CHAT, {"tools": [FLAT_TOOL], "tool_choice": NAMED_TOOL}, "no function name"),
        ("/invocations", {"tools": [{"function": {}}], "tool_choice": NAMED_TOOL}, "no function name"),
        (CHAT, {"logit_bias": {"1": float("nan")}}, "NaN"),
        (CHAT, {"use_beam_search": True, "stop": ["a"]}, "stop in beam search"),
        (CHAT, {"use_beam_search": 1, "stop": ["a"]}, "stop in beam search"),
        (f"{CHAT}/batch", {"stream": True}, "remove stream"),
        (CHAT, {"kv_transfer_params": {"prompt_features": {"a": 1}}}, "prompt_features"),
        ("/v1/completions", {"best_of": 2}, "best_of"),
        (RESPONSES, {"bad_words": ["a"]}, "bad_words in /v1/responses"),
        ("/v1/messages", {"seed": 0}, "seed in /v1/messages"),
        (GENERATE, {"temperature": 0}, "temperature in /inference"),
        (GENERATE, {"sampling_params": {"trace_decode_token_ids": [1]}}, "trace_decode_token_ids"),
        (CHAT, {"thinking_token_budget": 0, "stream": True}, "--reasoning-parser"),
        (GENERATE, {"sampling_params": {"thinking_token_budget": 9}}, "--reasoning-parser"),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "budget_tokens needs"),
        (CHAT, {"routed_experts_prompt_start": 1, "stream": True}, "--enable-return-routed-experts"),
        ("/generative_scoring", {"temperature": 2}, "temperature in /generative_scoring"),
    ],
)
def test_a_field_that_would_be_ignored_gets_400(post, route, body, message):
    response = post(route, body)
    assert (response.status_code, message in response.text) == (400, True), response.text


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"best_of": 1, "watermarking": False, "thinking_token_budget": -1, "vllm_xargs": {}, "store": True}),
        (CHAT, {"tools": [{"maximum": 2**64}], "logit_bias": {"1": float("-inf")}, "seed": 2**63}),
        (CHAT, {"use_beam_search": True, "n": 2, "top_p": 1.0, "stop": [], "response_format": {"type": "text"}}),
        (CHAT, {"use_beam_search": True, "top_k": -1, "seed": 1234}),
        ("/v1/completions", {"best_of": 2, "n": 2}),
        (f"{CHAT}/batch", {"stream": False}),
        (CHAT, {"kv_transfer_params": {"do_remote_decode": True, "prompt_token_ids": None}}),
        (CHAT, {"tools": [NAMED_TOOL], "tool_choice": NAMED_TOOL}),
        (RESPONSES, {"tools": [FLAT_TOOL], "tool_choice": FLAT_TOOL}),
        (RESPONSES, {"n": 1, "bad_words": None}),
        ("/tokenize", {"temperature": 0.5}),
        (CHAT, ["no object"]),
    ],
)
def test_a_request_that_asks_for_nothing_we_lack_arrives_unchanged(post, route, body):
    assert post(route, body).json() == {"text": json.dumps(body)}


CHAT_DEFAULTS = {"n": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False, "user": "a"}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
CLIENTS = {
    "OpenAI's chat": (CHAT, CHAT_DEFAULTS | STREAMED | {"store": False, "parallel_tool_calls": True, "stop": None}),
    "OpenAI's completions": (
        "/v1/completions",
        {"best_of": 1, "n": 1, "echo": False, "logit_bias": {}, "suffix": None},
    ),
    "a coding agent": (
        RESPONSES,
        {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "a", "tool_choice": "auto"},
    ),
    "Anthropic's messages": (
        "/v1/messages",
        {"max_tokens": 9, "temperature": 1, "metadata": {"user_id": "a"}, "thinking": {"type": "adaptive"}},
    ),
    "lm-eval": ("/v1/completions", {"max_tokens": 1, "temperature": 0, "logprobs": 1, "echo": True, "seed": 1234}),
    "vllm bench serve": (
        "/v1/completions",
        STREAMED | {"repetition_penalty": 1.0, "logprobs": None, "ignore_eos": True},
    ),
    "a prefill proxy": (CHAT, prefill_body({"max_completion_tokens": 9, "min_tokens": 2} | STREAMED)),
    "a prefill proxy, for responses": (RESPONSES, {"max_output_tokens": 1, "kv_transfer_params": FOR_PREFILL}),
    "a decode proxy": (CHAT, {"kv_transfer_params": Source("10.0.0.1", 14579, "0" * 32).as_params()}),
}


@pytest.mark.parametrize(("route", "body"), CLIENTS.values(), ids=CLIENTS)
def test_what_clients_send_unasked_arrives_unchanged(post, route, body):
    assert post(route, body).json() == {"text": json.dumps(body)}
