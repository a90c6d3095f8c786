"""The flags that are harmless or refused when they have a value other than their default. The rest are honoured."""

from vllm_ironwood.plugin.config.support import Support

# The fields of `AsyncEngineArgs`. Some of the honoured ones take only certain values, which their readers check.
ENGINE = Support(
    harmless={
        "XLA compiles every program before the first request": """
            enforce_eager compilation_config cudagraph_capture_sizes max_cudagraph_capture_size optimization_level
            performance_mode jit_monitor_mode jit_monitor_verbose
        """,
        "they choose among the kernels of other accelerators": """
            attention_backend attention_config kernel_config ir_op_priority moe_backend linear_backend monokernel
            enable_flashinfer_autotune mamba_config mamba_backend mamba_prefill_backend mamba_ssu_algorithm
            gdn_prefill_backend kda_prefill_backend kda_decode_backend sparse_indexer_topk_backend
            mm_encoder_attn_backend lora_split_k_reduction fully_sharded_loras specialize_active_lora
        """,
        "they tune the traffic between GPUs and their processes, and one process drives our devices": """
            all2all_backend all2all_timeout_seconds disable_custom_all_reduce disable_nccl_for_dp_synchronization
            dp_sync_interval data_parallel_rpc_port data_parallel_coordinator_startup_timeout_seconds enable_dbo
            dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule ubatch_size enable_shm_tensor_arena
        """,
        "memory is planned by arithmetic, and allocated by XLA": """
            enable_cumem_allocator enable_extensible_kv_cache skip_mm_profiling mm_ipc_gpu_memory_gb
        """,
        "images and videos are preprocessed on the CPU, sent with the step, and spread over all devices": """
            mm_encoder_tp_mode mm_processor_cache_type mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name
            mm_tensor_ipc mm_processor_device mm_device_do_normalize
        """,
        "they tune torch's loader": """
            safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
            shuffle_safetensors_files max_parallel_loading_workers pt_load_map_location release_weight_page_cache
        """,
        "it is always so": "use_replayssm enable_ep_weight_filter enable_batch_sharded_sampling",
        "the model has no sliding window": "disable_sliding_window swa_bounded_replay",
    },
    refused={
        "adapters change only the text layers' dense projections; merge any other into the checkpoint": """
            max_expert_lora_rank enable_tower_connector_lora enable_lora_embedding_modules enable_mixed_moe_lora_format
            enable_moe_shared_loras max_lora_cls_labels
        """,
        "an adapter is served whole, in --dtype, to the requests that name it": """
            lora_target_modules lora_dtype default_mm_loras
        """,
        "states are cached at the ends of prompts, answers and shared prefixes, in units of --block-size": """
            mamba_block_size prefix_match_unit enable_mamba_shared_prefix_checkpoint prefix_cache_retention_interval
        """,
        "text is made from text, images and video, and embeddings go neither in nor out": """
            enable_prompt_embeds enable_mm_embeds mm_encoder_only pooler_config io_processor_plugin diffusion_config
        """,
        "videos reach the vision tower whole": "video_pruning_rate video_pruning_method",
        "the vision tower computes in --dtype": """
            mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path
            mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_every_wrap
        """,
        "each rank keeps as many encoded tokens as the largest image has": "encoder_cache_size",
        "a chunk may have to end inside an image or video": "disable_chunked_mm_input",
        "the encoder cache stays on the devices": "ec_transfer_config ec_events_config ec_manager_config",
        "prefixes are offloaded to the server's own memory": "kv_offloading_backend",
        "weights stay on the devices while they serve, and no other process shares them": """
            offload_backend offload_group_size offload_num_in_group offload_prefetch_step offload_params cpu_offload_gb
            cpu_offload_params model_share_config
        """,
        "sleep frees the weights and the caches, and at level 2 keeps only what a trainer may lack": """
            sleep_mode_backend sleep_mode_offload_cudagraph sleep_preserve_parameter_names enable_nccl_comm_suspend
            checkpoint_prepare_on_startup
        """,
        "devices are split by --data-parallel-size and --tensor-parallel-size, and hosts joined by --nnodes": """
            pipeline_parallel_size pp_microbatch_min_tokens decode_context_parallel_size
            dcp_comm_backend dcp_q_replicate dcp_kv_cache_interleave_size cp_kv_cache_interleave_size device_ids
            distributed_executor_backend ray_workers_use_nsight data_parallel_address data_parallel_rank
            data_parallel_start_rank data_parallel_size_local data_parallel_hybrid_lb data_parallel_external_lb
            data_parallel_multi_port_external_lb data_parallel_backend enable_fault_tolerance fault_tolerance_config
            numa_bind numa_bind_nodes numa_bind_cpus
        """,
        "each device keeps the experts that it starts with": """
            enable_eplb eplb_config enable_elastic_ep elastic_ep_max_dp_size expert_placement_strategy
        """,
        "one step is scheduled ahead": "async_scheduling_depth",
        "the sampler does not offer it": """
            logits_processors watermark_config enable_trace_replay return_sampling_mask masked_token_ids use_fp64_gumbel
        """,
        "recurrent states are rounded to the nearest value": """
            enable_mamba_cache_stochastic_rounding mamba_cache_philox_rounds
        """,
        "all layers' pages have one format": "kv_cache_dtype_skip_layers",
        'formats are chosen by --quantization and by "precision" in --additional-config': "quantization_config",
        "no model has this part": "engram_config enable_hc_sp kv_sharing_fast_prefill",
        "these statistics are not collected": """
            enable_logging_iteration_details enable_mfu_metrics enable_layerwise_nvtx_tracing kv_cache_metrics
            kv_cache_metrics_sample cudagraph_metrics collect_detailed_traces
        """,
        "the streamer is tuned by its own variables, such as RUNAI_STREAMER_CONCURRENCY": "model_loader_extra_config",
        "the plugin supplies this part itself": """
            worker_cls scheduler_cls model_impl model_class_overrides disable_hybrid_kv_cache_manager ignore_patterns
        """,
    },
)

# The other flags of `vllm serve`. The API server is vLLM's own.
FRONTEND = Support(
    refused={
        "requests are checked by vLLM's Python HTTP server, so no other may take them": """
            grpc grpc_port headless_client_handshake_address
        """,
        "all ranks are in one engine, behind one port": """
            data_parallel_supervisor_port dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s
            dp_supervisor_probe_failure_threshold
        """,
        "no embeddings are scored": "enable_flash_late_interaction",
    },
)

# The keys of each flag that takes one of vLLM's configs and is not refused whole.
NESTED = {
    "speculative_config": Support(
        honoured="method num_speculative_tokens target_model_config target_parallel_config",  # vLLM adds the last two
        harmless={"they tune GPU code": "enforce_eager moe_backend attention_backend use_local_argmax_reduction"},
        refused={
            "drafts come from the checkpoint's own head, which is laid out, stored and cached as the model is": """
                model subfolder revision code_revision quantization kv_cache_dtype max_model_len tensor_parallel_size
                draft_tensor_parallel_size draft_decode_context_parallel_size draft_enable_eplb draft_model_config
                draft_parallel_config draft_load_config draft_lm_head_quantization index_share_for_mtp_iteration
                prompt_lookup_max prompt_lookup_min suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests
                suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor suffix_decoding_min_token_prob
                dspark_draft_topk xpress_topc speculator_options
            """,
            "each step drafts the same number of greedy tokens, and accepts only those that are also sampled": """
                parallel_drafting num_speculative_tokens_per_batch_size rejection_sample_method draft_sample_method
                draft_temperature_scale synthetic_acceptance_rates synthetic_acceptance_length
                enable_adaptive_verification prefill_skip_draft_verification prefill_context_kv_only fly_window_size
                fly_entropy_threshold fly_entropy_top_k
            """,
        },
    ),
    "kv_transfer_config": Support(
        honoured="kv_connector engine_id kv_role kv_port kv_connector_extra_config kv_load_failure_policy",
        refused={
            "the connector has no use for it": """
                kv_buffer_device kv_connector_module_path enable_permute_local_kv enable_kv_checksum
            """
        },
    ),
    "kv_events_config": Support("""
        enable_kv_cache_events publisher endpoint replay_endpoint buffer_steps hwm max_queue_size topic
        _frontend_endpoint
    """),
    "structured_outputs_config": Support("""
        backend disable_any_whitespace disable_additional_properties reasoning_parser reasoning_parser_plugin
        enable_in_reasoning
    """),
    "reasoning_config": Support("reasoning_parser reasoning_start_str reasoning_end_str"),
    "aux_output_config": Support(
        honoured="enable_return_routed_experts compact_layers",  # every layer routes, so the second changes nothing
        refused={
            "the routed experts are kept beside each cached page, and returned with the answer": """
                max_bytes object_key_prefix object_store object_store_extra_config
            """
        },
    ),
    "weight_transfer_config": Support("backend"),
    "logging_config": Support("log_level formatter configure_logging pylogging_config_file"),
    "watchdog_config": Support("timeout check_interval dump_dir"),
    "profiler_config": Support(
        honoured="""
            profiler torch_profiler_dir delay_iterations max_iterations ignore_frontend torch_profiler_with_stack
            torch_profiler_use_gzip
        """,  # the last three by the API server's own trace
        harmless={
            "they choose what torch records on a GPU": """
                torch_profiler_activities torch_profiler_with_flops torch_profiler_dump_cuda_time_total
                torch_profiler_record_shapes torch_profiler_with_memory capture_torch_profiler detailed_trace_annotation
            """
        },
        refused={
            "the trace is JAX's, and its steps are chosen by delay_iterations and max_iterations": """
                warmup_iterations active_iterations wait_iterations proton_profiler_dir proton_context proton_data
                proton_backend proton_mode proton_hook proton_output_format proton_graph_attribution
            """
        },
    ),
    "compilation_config": Support(
        harmless={
            "they tune torch.compile and CUDA graphs": """
                mode compile_cache_save_format backend custom_ops ir_enable_torch_wrap splitting_ops compile_mm_encoder
                cudagraph_mm_encoder encoder_cudagraph_token_budgets encoder_cudagraph_max_token_budget
                encoder_cudagraph_max_vision_items_per_batch encoder_cudagraph_max_frames_per_batch
                cudagraph_decoder_replay decoder_replay_cudagraph_capture_sizes decoder_replay_trim_threshold
                compile_sizes compile_ranges_endpoints inductor_compile_config inductor_passes cudagraph_mode
                use_breakable_cudagraph cudagraph_num_of_warmups cudagraph_capture_sizes
                prefill_cudagraph_capture_token_sizes max_prefill_cudagraph_capture_tokens
                decode_cudagraph_capture_request_sizes max_decode_cudagraph_capture_requests
                max_decode_cudagraph_capture_tokens cudagraph_copy_inputs cudagraph_specialize_lora
                use_inductor_graph_partition pass_config max_cudagraph_capture_size dynamic_shapes_config
                fast_moe_cold_start
            """
        },
        refused={'programs are stored where "compile_cache" in --additional-config says': "cache_dir debug_dump_path"},
    ),
    "kernel_config": Support(
        harmless={
            "they choose among the kernels of other accelerators": """
                ir_op_priority enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune
                enable_rocm_segmented_attn_autotune enable_rocm_aiter_gemm_warmup enable_cutedsl_warmup
                enable_jit_warmup deepep_v2_do_expand deepep_v2_do_cpu_sync monokernel amd_kernels moe_backend
                step5_attention_backend sparse_indexer_topk_backend flashinfer_sparse_mla_kernel linear_backend
                linear_backend_per_quant rdna_hybrid_w4a16_prefill_dequant b12x_moe_uncompressed_scales
            """
        }
    ),
    "attention_config": Support(
        harmless={
            "they tune the kernels of other accelerators, or of other models": """
                backend minimax_m3_msa_decode_backend backend_per_kind flash_attn_version
                flash_attn_max_num_splits_for_cuda_graph tokenspeed_mla_min_split_kv tq_max_kv_splits_for_cuda_graph
                use_trtllm_attention disable_flashinfer_q_quantization mla_prefill_backend flashinfer_paged_backend
                trtllm_ragged_backend indexer_kv_dtype indexer_decode_cp indexer_sparse_logits indexer_logits_dtype
                sparse_mla_shard_q sparse_mla_shard_q_mode sparse_mla_shard_q_min_tokens minimax_m3_indexer_cp
                sparse_mla_force_mqa sparse_mla_prefill_workspace_factor flex_attn_block_m flex_attn_block_n
                flex_attn_q_block_size flex_attn_kv_block_size
            """
        },
        refused={
            "attention is causal and dense, with queries in --dtype": """
                use_non_causal hisparse_config use_prefill_query_quantization
            """
        },
    ),
    "mamba_config": Support(
        harmless={"they choose among the kernels of other accelerators": "backend prefill_backend ssu_algorithm"},
        refused={
            "recurrent states are rounded to the nearest value": """
                enable_stochastic_rounding stochastic_rounding_philox_rounds
            """
        },
    ),
}
