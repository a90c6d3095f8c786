"""Gives HTTP 400 to a request that vLLM would partly ignore, or would fail to pass to its engine.

It reads the body before vLLM does, since by the platform's own check vLLM has dropped some fields and begun a stream.
"""

import json
from collections.abc import Collection, Mapping
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.datastructures import State
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.generate.generative_scoring.serving import GenerativeScoringRequest
from vllm.entrypoints.openai.chat_completion.protocol import BatchChatCompletionRequest, ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMValidationError

from vllm_ironwood.plugin.internals.api_key import get_route_path
from vllm_ironwood.plugin.server.before_streaming import check_against_server
from vllm_ironwood.plugin.server.pins import pin_request
from vllm_ironwood.plugin.server.request_support import HTTP, REMOVED, SAMPLING, STRUCTURED_OUTPUTS
from vllm_ironwood.plugin.server.sampling_params import asks_for_something, refuse_fields

BATCH = "/v1/chat/completions/batch"
SCORING = "/generative_scoring"
# The routes that run the model and take unknown fields, and the fields that each reads.
FIELDS = {
    "/v1/chat/completions": {*ChatCompletionRequest.model_fields},
    BATCH: {*ChatCompletionRequest.model_fields, *BatchChatCompletionRequest.model_fields},
    "/v1/completions": {*CompletionRequest.model_fields},
    "/v1/responses": {*ResponsesRequest.model_fields},
    "/v1/messages": {*AnthropicMessagesRequest.model_fields},
    "/inference/v1/generate": {*GenerateRequest.model_fields},
    "/invocations": {*ChatCompletionRequest.model_fields, *CompletionRequest.model_fields},
    SCORING: {*GenerativeScoringRequest.model_fields},
}
PINNABLE = {*FIELDS, "/cohere/v2/chat"} - {SCORING}
BEAM_FIELDS = {
    *("n", "max_tokens", "temperature", "ignore_eos", "logprobs", "allowed_token_ids"),
    *("include_stop_str_in_output", "skip_special_tokens"),
    "seed",  # it draws no random number, so any seed gives the same answer again
}
RENDERED = ("messages", "input", "system", "tools", "documents")  # they become text, so any number will do
PRERENDERED = ("prompt_token_ids", "prompt_features")  # in kv_transfer_params


class CheckBodies:
    def __init__(self, app: ASGIApp, *, takes_token_ids: bool) -> None:
        self._app = app
        self._takes_token_ids = takes_token_ids

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        try:
            content = await Request(scope, receive).body()
            route = get_route_path(scope)
            body = _parse(content)
            self._check(route, body, scope["app"].state)
            if route in PINNABLE:
                content = pin_request(scope, body, content)
        except ClientDisconnect:
            return None
        except VLLMValidationError as refusal:
            response = JSONResponse(create_error_response(refusal).model_dump(), HTTPStatus.BAD_REQUEST)
            return await response(scope, receive, send)
        return await self._app(scope, _with_body(content, receive), send)

    def _check(self, route: str, body: Mapping[str, Any], state: State) -> None:
        if not self._takes_token_ids:
            _refuse_prerendered(body.get("kv_transfer_params"))
        _refuse_nameless_tools(body.get("tool_choice"), body.get("tools"), route)
        if route in FIELDS:
            _refuse_unsendable(body)
            _refuse_unsupported(body)
            _refuse_unread(body, FIELDS[route], route)
            check_against_server({name: body[name] for name in FIELDS[route] & body.keys()}, state)
            if isinstance(params := body.get("sampling_params"), dict):
                check_against_server(params, state)
            _refuse_streamed_routing(body, route)
        if route == BATCH and body.get("stream"):
            raise VLLMValidationError(f"vLLM does not stream {BATCH}; remove stream.", parameter="stream")


def _parse(content: bytes) -> dict[str, Any]:
    """What is no JSON object is left to the route."""

    def constant(name: str) -> float:
        if name == "NaN":  # vLLM would read a bias of NaN as -100
            raise VLLMValidationError("The request holds NaN, which is not JSON; give a number or null.")
        return float(name)

    try:
        body = json.loads(content, parse_constant=constant)
    except RecursionError:
        raise VLLMValidationError("The request's JSON is nested too deeply.") from None
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}


def _refuse_prerendered(params: Any) -> None:
    """vLLM lets these replace the rendered messages on any server with our connector, even if it only offloads."""
    for key in PRERENDERED:
        if isinstance(params, dict) and params.get(key) is not None:
            raise VLLMValidationError(
                f"{key} in kv_transfer_params would bypass the chat template; remove it, "
                "or start the server with --enable-prompt-token-ids if every client may do so.",
                parameter=f"kv_transfer_params.{key}",
            )


def _refuse_nameless_tools(choice: Any, tools: Any, route: str) -> None:
    """vLLM looks for the chosen tool before it checks their form, and answers a missing key with HTTP 500."""
    if route.startswith(("/v1/chat/", "/invocations")) and isinstance(choice, dict) and isinstance(tools, list):
        for tool in tools:
            function = tool.get("function") if isinstance(tool, dict) else None
            if not isinstance(function, dict) or "name" not in function:
                form = '{"type": "function", "function": {"name": ...}}'
                raise VLLMValidationError(f"A tool has no function name; write each as {form}.", parameter="tools")


def _refuse_streamed_routing(body: Mapping[str, Any], route: str) -> None:
    if body.get("stream") and body.get("routed_experts_prompt_start"):
        raise VLLMValidationError(
            f"vLLM streams no routed experts on {route}; remove stream, or use /inference/v1/generate.",
            parameter="routed_experts_prompt_start",
        )


def _refuse_unsendable(body: Mapping[str, Any]) -> None:
    for name in body.keys() - RENDERED:
        try:
            msgspec.msgpack.encode((name, body[name]))
        except (OverflowError, UnicodeError, RecursionError) as fault:
            cause = "an integer beyond 64 bits" if isinstance(fault, OverflowError) else "malformed text or nesting"
            shown = ascii(name)[1:-1]
            raise VLLMValidationError(f"{shown} holds {cause}; send a value in its range.", parameter=shown) from None


def _refuse_unsupported(body: Mapping[str, Any]) -> None:
    if body.get("best_of") == body.get("n"):  # every answer is returned, so none has to be chosen
        body = {**body, "best_of": None}
    refuse_fields(body, HTTP)
    refuse_fields(body, REMOVED)
    for params in (body, body.get("sampling_params")):
        if isinstance(params, dict):
            refuse_fields(params, SAMPLING)
            _refuse_grammar_options(params.get("structured_outputs"))


def _refuse_grammar_options(grammar: Any) -> None:
    if isinstance(grammar, dict):
        refuse_fields(grammar, STRUCTURED_OUTPUTS)
    elif grammar is not None:  # vLLM would fail on it before it checks the type
        raise VLLMValidationError("structured_outputs must be a JSON object.", parameter="structured_outputs")


def _refuse_unread(body: Mapping[str, Any], read: Collection[str], where: str) -> None:
    """vLLM drops a sampling parameter that the route lacks, and most of them under beam search."""
    if body.get("use_beam_search") and "use_beam_search" in read:
        read = BEAM_FIELDS
        where = "beam search"
    for name in (*SAMPLING.names, "response_format"):
        if name not in read and asks_for_something(name, body.get(name)) and body[name] != {"type": "text"}:
            raise VLLMValidationError(f"vLLM does not apply {name} in {where}; remove it.", parameter=name)


def _with_body(content: bytes, receive: Receive) -> Receive:
    """After the body it waits, as `receive` does, for the client to hang up."""
    unread = [{"type": "http.request", "body": content}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
