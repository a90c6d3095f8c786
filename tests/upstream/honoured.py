"""The flags and request fields that work as vLLM documents them, by its own code or by ours.

The plugin lists only the exceptions. Add a new name here once you know that it is no exception.
"""

# The fields of `AsyncEngineArgs`.
ENGINE = """
    model model_weights served_model_name revision code_revision hf_token hf_config_path hf_overrides config_format
    trust_remote_code runner convert dtype seed max_model_len max_logprobs quantization
    allow_deprecated_quantization generation_config override_generation_config load_format download_dir
    use_tqdm_on_load enable_sleep_mode weight_transfer_config

    tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init tokens_only renderer_num_workers
    reasoning_parser reasoning_parser_plugin reasoning_config structured_outputs_config

    data_parallel_size tensor_parallel_size enable_expert_parallel nnodes node_rank master_addr master_port
    distributed_timeout_seconds cpu_distributed_timeout_seconds worker_extension_cls additional_config
    _api_process_count _api_process_rank

    block_size gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override kv_cache_dtype
    enable_prefix_caching prefix_caching_hash_algo mamba_cache_dtype mamba_ssm_cache_dtype replayssm_buffer_len
    kv_offloading_size kv_transfer_config kv_events_config

    max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs max_num_queued_reqs
    max_num_queued_tokens max_num_inflight_kv_loads max_async_kv_loads_per_step long_prefill_token_threshold
    long_prefill_token_threshold_adaptive scheduling_policy enable_chunked_prefill scheduler_reserve_full_isl
    watermark prefill_schedule_interval cache_aware_admission_window cache_aware_admission_threshold
    enable_prefill_hold prefill_hold_ttft_weight prefill_hold_max_wait prefill_context_parallel_size
    async_scheduling stream_interval speculative_config spec_method spec_model spec_tokens

    language_model_only limit_mm_per_prompt media_io_kwargs mm_processor_kwargs mm_processor_cache_gb
    mm_hasher_algorithm interleave_mm_strings allowed_local_media_path allowed_media_domains

    enable_lora max_loras max_lora_rank max_cpu_loras logprobs_mode enable_return_routed_experts aux_output_config

    logging_config log_level enable_log_requests disable_log_stats aggregate_engine_logging otlp_traces_endpoint
    show_hidden_metrics_for_version custom_histogram_buckets per_request_spec_decode_metrics
    enable_mm_processor_stats profiler_config watchdog_config fail_on_environ_validation shutdown_timeout
"""

# The other flags of `vllm serve`.
FRONTEND = """
    help model_tag config headless api_server_count host port uds root_path middleware api_key allow_credentials
    allowed_origins allowed_methods allowed_headers ssl_keyfile ssl_certfile ssl_ca_certs enable_ssl_refresh
    ssl_cert_reqs ssl_ciphers h11_max_incomplete_event_size h11_max_header_count sse_keep_alive_interval
    enable_request_id_headers disable_fastapi_docs enable_offline_docs endpoint_plugin_stop_timeout

    chat_template chat_template_content_format default_chat_template_kwargs reasoning_effort_map response_role
    trust_request_chat_template trust_request_mm_kwargs enable_prompt_token_ids return_tokens_as_token_ids
    enable_auto_tool_choice exclude_tools_when_tool_choice_none tool_call_parser tool_parser_plugin tool_server
    tool_strict_level cohere_is_reasoning_model cohere_format anthropic_disabled_thinking_effort
    enable_tokenizer_info_endpoint max_tokenize_tokens enable_scale_out mm_tensor_refs_config lora_modules

    enable_prompt_tokens_details enable_per_request_metrics enable_server_load_tracking enable_force_include_usage
    fingerprint_mode fingerprint_value max_log_len enable_log_outputs enable_log_deltas log_error_stack
    uvicorn_log_level disable_uvicorn_access_log disable_access_log_for_endpoints
"""

# The fields of the routes' bodies, besides the sampling parameters.
HTTP = """
    model request_id stream stream_options cache_salt priority kv_transfer_params

    messages prompt suffix input instructions system documents tools tool_choice parallel_tool_calls max_tool_calls
    chat_template chat_template_kwargs add_generation_prompt continue_final_message add_special_tokens
    reasoning reasoning_effort thinking truncate_prompt_tokens truncation_side truncation media_io_kwargs
    mm_processor_kwargs previous_response_id background

    max_completion_tokens max_output_tokens stop_sequences top_logprobs response_format text output_config
    use_beam_search length_penalty

    echo include include_reasoning enable_response_messages return_tokens_as_token_ids return_token_ids
    return_token_strs return_token_offsets return_prompt_text return_weight_versions mm_payload return_mm_kwargs

    tokens token_ids token_offsets features content_parts sampling_params reasoning_ended reasoning_parser_kwargs
    return_prompt_features encode_media_fragment output_mode parse_context generate_response generate_responses
    generate_chunk stream_state prompt_tokens prompt_token_ids chat_request completion_request
"""
