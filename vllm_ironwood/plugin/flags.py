"""Sets our defaults for vLLM's flags, and refuses the flags that we would otherwise ignore."""

import dataclasses
from fnmatch import fnmatchcase
from pathlib import Path

from vllm.config import EPLBConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.runai_utils import ObjectStorageModel
from vllm.transformers_utils.utils import is_cloud_storage

from vllm_ironwood.checkpoint.streamer import check_installed, copy_small_files
from vllm_ironwood.plugin.backends import GqaBackend
from vllm_ironwood.specs.quantization_config import check_quantization

LOAD_FORMATS = ("auto", "safetensors", "runai_streamer", "dummy")

# Patterns over the fields of `EngineArgs`, by the reason why a value other than the default is refused.
UNSUPPORTED = {
    "LoRA is not supported; merge the adapter into the checkpoint": "*lora*",
    "states are cached at the ends of prompts and answers and where prompts branch, in units of --block-size": (
        "mamba_block_size prefix_match_unit *_shared_prefix_* prefix_cache_retention_interval"
    ),
    "text is made from text, images and video, and embeddings go neither in nor out": (
        "enable_prompt_embeds enable_mm_embeds mm_encoder_only pooler_config diffusion_config"
    ),
    "pictures reach the vision tower whole, in the step's message, and it has one form": (
        "video_pruning_* mm_encoder_attn_* mm_encoder_tp_mode mm_processor_cache_type mm_tensor_ipc mm_ipc_*"
    ),
    "each rank keeps as many encoded tokens as the largest image has": "encoder_cache_size",
    "a chunk may have to end inside a picture": "disable_chunked_mm_input",
    "encoded pictures stay on the devices": "ec_*_config",
    "prefixes are offloaded to the server's own memory": "kv_offloading_backend",
    "weights stay on the devices": (
        "offload_* cpu_offload_* enable_sleep_mode weight_transfer_config checkpoint_prepare_on_startup"
    ),
    "devices are split by --data-parallel-size and --tensor-parallel-size, and hosts joined by --nnodes": (
        "pipeline_parallel_size *_context_parallel_size device_ids distributed_executor_backend data_parallel_address "
        "data_parallel_*rank data_parallel_size_local data_parallel_*_lb data_parallel_backend *eplb* *elastic_ep* "
        "expert_placement_strategy *dbo* ubatch_size enable_hc_sp *fault_tolerance* numa_bind*"
    ),
    "the sampler does not offer it": (
        "logits_processors logprobs_mode watermark_config enable_trace_replay return_sampling_mask masked_token_ids "
        "use_fp64_gumbel enable_return_routed_experts aux_output_config"
    ),
    "it tunes code for other accelerators": (
        "attention_backend attention_config kernel_config mamba_config mamba_backend mamba_ssu_algorithm moe_backend "
        "linear_backend all2all_backend *_prefill_backend *_decode_backend *cudagraph* monokernel compilation_config "
        "*flashinfer* *stochastic_rounding kv_sharing_fast_prefill kv_cache_dtype_skip_layers quantization_config "
        "enable_cumem_allocator ir_op_priority enable_batch_sharded_sampling sparse_indexer_* engram_config dcp_*"
    ),
    "these statistics are not collected": (
        "enable_logging_iteration_details enable_mfu_metrics enable_layerwise_nvtx_tracing kv_cache_metrics*"
    ),
    "the streamer is tuned by its own variables, such as RUNAI_STREAMER_CONCURRENCY": "model_loader_extra_config",
    "the plugin supplies this part itself": (
        "worker_cls scheduler_cls model_impl model_class_overrides disable_hybrid_kv_cache_manager "
        "*safetensors_* ignore_patterns max_parallel_loading_workers"
    ),
}


def apply_defaults(args: EngineArgs) -> None:
    args.mm_device_do_normalize = False  # the processor then does it, with the checkpoint's own mean and spread
    if args.enable_prefix_caching is None:
        args.enable_prefix_caching = True
    if args.kv_events_config and args.kv_events_config.enable_kv_cache_events and not args.enable_prefix_caching:
        raise ValueError("Only cached prefixes are announced; remove --kv-events-config or --no-enable-prefix-caching.")


def refuse_unsupported(args: EngineArgs) -> None:
    defaults = EngineArgs(model=args.model)
    already_true = {
        "distributed_executor_backend": ("uni", "mp"),
        "data_parallel_size_local": (max(args.data_parallel_size // max(args.nnodes, 1), 1),),
        "eplb_config": (EPLBConfig(num_redundant_experts=0),),  # what the first process leaves for the API servers
    }
    for field in dataclasses.fields(EngineArgs):
        # Turning off what we lack is no request for it.
        accepted = (getattr(defaults, field.name), None, *already_true.get(field.name, ()))
        if (value := getattr(args, field.name)) is not False and value not in accepted:
            for reason, patterns in UNSUPPORTED.items():
                if any(fnmatchcase(field.name, pattern) for pattern in patterns.split()):
                    raise ValueError(f"Remove --{field.name.replace('_', '-')}: in vllm-ironwood {reason}.")
    GqaBackend.check_dtype(args.kv_cache_dtype, "bfloat16")  # vLLM would answer a misspelt one with its own list
    if args.load_format not in LOAD_FORMATS:
        raise ValueError(f"vllm-ironwood cannot use --load-format {args.load_format}; use {', '.join(LOAD_FORMATS)}.")
    if args.runner not in ("auto", "generate") or args.convert not in ("auto", "none"):
        raise ValueError("Remove --runner and --convert: vllm-ironwood only generates text.")
    if args.quantization is not None:
        check_quantization(args.quantization)
    if args.load_format == "runai_streamer":
        check_installed(args.model)
    if is_cloud_storage(args.model) and args.load_format == "safetensors":
        raise ValueError(f"Remove --load-format safetensors: only the streamer can read {args.model}.")
    if is_cloud_storage(args.model) and args.revision:
        raise ValueError(f"Remove --revision: {args.model} is a bucket, which has none.")


def fetch_from_buckets(args: EngineArgs) -> None:
    """Point `args` at local copies of the config and the tokenizer, as vLLM would a moment later.

    Its own copy rewrites files while other API servers read them, and meets a wrong path with a client's traceback.
    """
    copies = {}
    for url in {args.model, args.tokenizer or args.model}:
        if is_cloud_storage(url):
            copies[url] = ObjectStorageModel(url).dir
            names = copy_small_files(url, Path(copies[url]))
            needed = "config.json" if url == args.model else "tokenizer_config.json"
            if needed not in names and not args.hf_config_path:
                raise ValueError(f"{url} holds no {needed}; give the path of the folder that does.")
    if args.model in copies:
        args.served_model_name = args.served_model_name or args.model
        if args.load_format != "dummy":  # vLLM refuses that format beside a bucket's weights
            args.model_weights = args.model
    args.model, args.tokenizer = copies.get(args.model, args.model), copies.get(args.tokenizer, args.tokenizer)
