"""What vLLM's configuration says of thinking budgets and of returning the routed experts."""

from vllm.config import VllmConfig

from vllm_ironwood.specs import MAX_MARKER_TOKENS, ThinkingMarkers


def thinking_markers(config: VllmConfig) -> ThinkingMarkers | None:
    reasoning = config.reasoning_config
    if not (reasoning and reasoning.enabled):
        return None
    end = tuple(reasoning.natural_reasoning_end_token_ids)
    forced_end = tuple(reasoning.reasoning_end_token_ids)
    if not any(forced_end[index : index + len(end)] == end for index in range(len(forced_end))):
        raise ValueError(
            f"reasoning_end_str {reasoning.reasoning_end_str!r} lacks the tokens at which --reasoning-parser ends the "
            "thinking, so it would be forced for ever; end it with the parser's marker, such as </think>."
        )
    markers = ThinkingMarkers(tuple(reasoning.reasoning_start_token_ids), end, forced_end)
    if (tokens := sum(map(len, markers))) > MAX_MARKER_TOKENS:
        raise ValueError(
            f"The markers of thinking have {tokens} tokens together, and the most is {MAX_MARKER_TOKENS}; "
            "shorten reasoning_end_str in --reasoning-config."
        )
    return markers


def returns_routed_experts(config: VllmConfig) -> bool:
    if config.aux_output_config.enabled and config.kv_transfer_config:
        raise ValueError(
            "Blocks that are offloaded or handed over carry no routing; remove --enable-return-routed-experts, or else "
            "--kv-offloading-size and --kv-transfer-config."
        )
    return config.aux_output_config.enabled
