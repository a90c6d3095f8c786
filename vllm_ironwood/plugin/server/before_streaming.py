"""Checks that need the server's configuration. vLLM makes them only once a stream has begun with HTTP 200."""

from collections.abc import Mapping
from typing import Any

from starlette.datastructures import State
from vllm.exceptions import VLLMValidationError

from vllm_ironwood.plugin.server.request_support import NO_ROUTING
from vllm_ironwood.specs import MAX_LOGPROB_TOKEN_IDS


def check_against_server(fields: Mapping[str, Any], state: State) -> None:
    """A value of the wrong type is left to the route."""
    if isinstance(token_ids := fields.get("logprob_token_ids"), list):
        vocab = state.vllm_config.model_config.get_vocab_size()
        is_unknown = any(isinstance(token, int) and not 0 <= token < vocab for token in token_ids)
        if is_unknown or len(token_ids) > MAX_LOGPROB_TOKEN_IDS:
            raise VLLMValidationError(
                f"logprob_token_ids takes at most {MAX_LOGPROB_TOKEN_IDS} ids, each from 0 to {vocab - 1}.",
                parameter="logprob_token_ids",
            )
    if name := _budget_field(fields):
        reasoning = state.vllm_config.reasoning_config
        if not (reasoning and reasoning.enabled):
            raise VLLMValidationError(f"{name} needs a server with --reasoning-parser qwen3.", parameter=name)
    if fields.get("routed_experts_prompt_start") and not state.vllm_config.aux_output_config.enabled:
        raise VLLMValidationError(NO_ROUTING, parameter="routed_experts_prompt_start")


def _budget_field(fields: Mapping[str, Any]) -> str | None:
    thinking = fields.get("thinking")
    if isinstance(thinking, dict) and thinking.get("type") == "enabled":
        return "thinking.budget_tokens"
    return None if fields.get("thinking_token_budget") in (None, -1) else "thinking_token_budget"
