"""What becomes of each field of a request. A refused one may still be sent with a value that turns it off."""

from vllm_ironwood.plugin.config.support import Support

NO_ROUTING = "routed_experts_prompt_start needs a server with --enable-return-routed-experts."

# The numbers that ask for nothing, where that is not 0.
NEUTRAL: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("n", "best_of", "top_p", "repetition_penalty"), (1,)),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens", "detokenize"), (True,)),
    "top_k": (-1, 0),
    "thinking_token_budget": (-1,),
    "temperature": (),
    "seed": (),
}

# `SamplingParams`, which `LLM()` and /inference/v1/generate take as they are. `sampling_of` reads those that we apply.
SAMPLING = Support(
    honoured="""
        temperature top_k top_p min_p seed repetition_penalty frequency_penalty presence_penalty logit_bias min_tokens
        allowed_token_ids bad_words logprobs prompt_logprobs prompt_logprob_start structured_outputs extra_args
        thinking_token_budget logprob_token_ids prompt_logprob_token_ids routed_experts_prompt_start

        n stop stop_token_ids ignore_eos max_tokens repetition_detection flat_logprobs detokenize skip_special_tokens
        spaces_between_special_tokens include_stop_str_in_output output_kind stream_interval skip_clone
        output_text_buffer_length skip_reading_prefix_cache
    """,
    refused={
        "ask for prompt_logprobs instead": "trace_decode_token_ids",
        "remove it, since no text is watermarked": "watermarking",
    },
)

STRUCTURED_OUTPUTS = Support(
    honoured="json regex choice grammar json_object structural_tag",
    refused={
        "vLLM reads it only from the server's --structured-outputs-config": """
            disable_any_whitespace disable_additional_properties
        """,
        "write the whitespace into a grammar instead": "whitespace_pattern",
    },
)

# The other fields of the bodies that vLLM's routes take. A name means the same on each route that has it.
HTTP = Support(
    harmless={
        "they label a request": "user metadata safety_identifier session_id",
        "they are hints for OpenAI's own service": """
            service_tier prompt_cache_key prompt_cache_options prompt_cache_retention
        """,
        "clients send it unasked; without vLLM's store, a later previous_response_id gets HTTP 404": "store",
    },
    refused={
        "remove it": "vllm_xargs",
        "send images and videos whole": "ec_transfer_params",
        "send text or token ids": "prompt_embeds",
        "ask for n answers instead": "best_of",
        "beam search is tuned by length_penalty alone": "early_stopping",
        "send the conversation as input": "previous_input_messages",
        "the backend is chosen by the server's --structured-outputs-config": "guided_decoding_backend",
    },
)

# vLLM once took these, and now answers them with text that follows no grammar.
REMOVED = Support(
    refused={
        "use structured_outputs instead": """
            guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern
        """
    }
)
