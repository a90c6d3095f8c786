"""What vLLM's configuration says of thinking budgets and of returning the routed experts."""

from vllm.config import VllmConfig
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_ironwood.specs import MAX_MARKER_TOKENS, ModelSpec, ThinkingMarkers

TOOL_CALL = "<tool_call>"


def thinking_markers(config: VllmConfig) -> ThinkingMarkers | None:
    reasoning = config.reasoning_config
    if not (reasoning and reasoning.enabled):
        return None
    end = tuple(reasoning.natural_reasoning_end_token_ids)
    forced_end = tuple(reasoning.reasoning_end_token_ids)
    if forced_end[-len(end) :] != end:
        raise ValueError(
            f"reasoning_end_str {reasoning.reasoning_end_str!r} is forced until --reasoning-parser ends the thinking, "
            "and no further; end it with the parser's marker, such as </think>."
        )
    start = tuple(reasoning.reasoning_start_token_ids)
    markers = ThinkingMarkers(start, end, forced_end, _tool_call_marker(config, start))
    if (tokens := sum(map(len, markers))) > MAX_MARKER_TOKENS:
        raise ValueError(
            f"The markers of thinking have {tokens} tokens together, and the most is {MAX_MARKER_TOKENS}; "
            "shorten reasoning_end_str in --reasoning-config."
        )
    return markers


def _tool_call_marker(config: VllmConfig, start: tuple[int, ...]) -> tuple[int, ...]:
    """Qwen may call a tool without closing its thinking. An end that was forced later would land in the arguments."""
    if not (name := config.reasoning_config.reasoning_parser):
        return ()
    tokenizer = cached_tokenizer_from_config(model_config=config.model_config)
    marker = tuple(tokenizer.encode(TOOL_CALL, add_special_tokens=False))
    parser = ReasoningParserManager.get_reasoning_parser(name)(tokenizer)
    return marker if parser.is_reasoning_end([*start, *marker]) else ()


def returns_routed_experts(config: VllmConfig, model: ModelSpec) -> bool:
    if config.aux_output_config.enabled and not model.experts:
        raise ValueError("A dense model routes nothing; remove --enable-return-routed-experts.")
    if config.aux_output_config.enabled and config.kv_transfer_config:
        raise ValueError(
            "Blocks that are offloaded or handed over carry no routing; remove --enable-return-routed-experts, or else "
            "--kv-offloading-size and --kv-transfer-config."
        )
    return config.aux_output_config.enabled
