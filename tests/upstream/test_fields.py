"""The fields of vLLM's that we build, merge or overwrite. A new one would be dropped, and a renamed one set in vain."""

import ast
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest
import uvicorn
from vllm import EngineArgs, SamplingParams
from vllm.benchmarks.datasets import SampleRequest
from vllm.benchmarks.lib.endpoint_request_func import RequestFuncOutput
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config import CacheConfig, CompilationConfig, ModelConfig, ParallelConfig, SchedulerConfig, VllmConfig
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVEventBatch
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorStats
from vllm.entrypoints.launchers import launcher
from vllm.outputs import RequestError
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import CachedRequestData, GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, MambaSpec
from vllm.v1.metrics.stats import PrefillStats, PrefixCacheStats, SchedulerStats
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.spec_decode.metrics import SpecDecodingStats
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_ironwood import plugin
from vllm_ironwood.plugin.internals.scheduler import HookedScheduler
from vllm_ironwood.plugin.scheduling.rank_scheduler import RankScheduler

SOURCES = {path: ast.parse(path.read_text()) for path in Path(plugin.__file__).parent.rglob("*.py")}

# Every field of each message: first those that we fill or read, then those that we leave. Before a new field joins the
# second list, make sure that only a feature which we refuse can set it, or that vLLM fills it in after us.
MESSAGES = {
    EngineCoreOutputs: (
        "outputs scheduler_stats finished_requests packed_logprobs",
        "engine_index timestamp utility_output wave_complete start_wave weight_version",
    ),
    EngineCoreOutput: (
        "request_id new_token_ids finish_reason kv_transfer_params trace_headers error routed_experts",
        """new_prompt_logprobs_tensors pooling_output stop_reason events ec_transfer_params prefill_stats
        num_nans_in_logits mm_cache_miss_hashes new_sampling_mask spec_decode_metrics prompt_token_id_logprobs
        watermarking aux_objects""",
    ),
    SchedulerStats: (
        """num_running_reqs num_waiting_reqs num_skipped_waiting_reqs num_preempted_reqs num_kv_fetch_reqs_by_stage
        kv_cache_usage prefix_cache_stats connector_prefix_cache_stats spec_decoding_stats kv_connector_stats
        waiting_lora_adapters running_lora_adapters cudagraph_stats""",
        """step_counter current_wave iteration_records queued_workload engine_idle kv_cache_eviction_events
        ec_connector_stats perf_stats""",
    ),
    CUDAGraphStat: ("num_unpadded_tokens num_padded_tokens num_paddings runtime_mode", ""),
    PrefixCacheStats: (
        "reset requests queries hits preempted_requests preempted_queries preempted_hits hits_by_source",
        "",
    ),
    SpecDecodingStats: (
        """num_spec_tokens num_drafts num_draft_tokens num_verified_tokens num_accepted_tokens
        num_accepted_tokens_per_pos num_draft_tokens_per_pos num_verified_tokens_per_pos""",
        "",
    ),
    SchedulerOutput: (
        """scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens total_num_scheduled_tokens finished_req_ids
        scheduled_encoder_inputs free_encoder_mm_hashes preempted_req_ids has_structured_output_requests
        has_structured_output_spec_decode pending_structured_output_tokens kv_connector_metadata""",
        """scheduled_spec_decode_tokens encoder_input_updates iteration_details has_sync_kv_loads skip_drafts
        has_pending_kv_transfers kv_checksum_scheduled aux_output_connector_metadata ec_connector_metadata
        new_block_ids_to_zero kv_cache_block_copies mamba_prefill_checkpoints kv_connector_block_state
        kv_checksums_to_send num_spec_tokens_to_schedule encoder_cache_events encoder_cache_epoch""",
    ),
    NewRequestData: (
        """req_id prompt_token_ids mm_features sampling_params block_ids num_computed_tokens prefill_token_ids
        lora_request""",
        "pooling_params prompt_embeds prompt_is_token_ids prompt_embeds_offset replay_start",
    ),
    CachedRequestData: ("req_ids new_block_ids", "new_token_ids num_computed_tokens num_output_tokens"),
    GrammarOutput: ("structured_output_request_ids grammar_bitmask", ""),
    ModelRunnerOutput: (
        "req_ids sampled_token_ids logprobs prompt_logprobs_dict prompt_token_id_logprobs_dict kv_connector_output",
        """pooler_output ec_connector_output num_nans_in_logits cudagraph_stats
        num_drafted_tokens_per_req num_verified_tokens_per_req aux_output_connector_output aux_dropped_objects
        sampling_masks iteration_records""",
    ),
    KVConnectorOutput: (
        "finished_recving failed_recving kv_connector_stats kv_connector_worker_meta",
        "finished_sending kv_cache_events invalid_block_ids mrope_position_deltas expected_finished_count kv_checksums",
    ),
    LogprobsLists: ("logprob_token_ids logprobs sampled_token_ranks cu_num_generated_tokens", ""),
    LogprobsTensors: (
        "logprob_token_ids logprobs selected_token_ranks",
        "cu_num_generated_tokens cu_num_generated_tokens_tensor",
    ),
    DraftTokenIds: ("req_ids draft_token_ids", ""),
    BlockStored: (
        "block_hashes parent_block_hash token_ids block_size lora_id medium lora_name extra_keys",
        "group_idx kv_cache_spec_kind kv_cache_spec_sliding_window locality ownership session_id lookahead_token_ids",
    ),
    BlockRemoved: ("block_hashes medium", "group_idx locality ownership"),
    AllBlocksCleared: ("", ""),
    KVEventBatch: ("ts events", "data_parallel_rank"),
    KVConnectorStats: ("data", ""),
    SampleRequest: (
        "prompt prompt_len expected_output_len chat_messages request_overrides",
        "multi_modal_data lora_request request_id timestamp",
    ),
    RequestError: ("code message", "retryable"),
    CompilationTimes: ("language_model encoder", "num_kv_blocks"),
    KVCacheBlocks: ("blocks", ""),
    XgrammarBackend: ("vllm_config tokenizer vocab_size", ""),
    KVCacheConfig: (
        "num_blocks kv_cache_tensors kv_cache_groups",
        """prefix_cache_retention_interval kv_cache_layout hash_block_size cache_hit_alignment_tokens pipeline_stages
        hisparse_host_num_blocks hisparse_host_block_stride hisparse_shared_host_pool kv_tp_replicas
        global_kv_cache_groups needs_kv_cache_zeroing""",
    ),
    AttentionSpec: (
        "block_size num_kv_heads head_size dtype state_content_bytes",
        """dcp_sharded block_stride_alignment tokens_per_state page_size_padded max_tp_shards head_size_v kv_quant_mode
        num_head_slots kv_head_major_slots cache_role topk_buffer_width is_index_group_leader""",
    ),
    MambaSpec: (
        "block_size shapes dtypes mamba_type",
        "dcp_sharded block_stride_alignment tokens_per_state page_size_padded component_specs tp_replicated",
    ),
}

# The classes of the objects whose attributes we assign, by what the plugin calls them.
OWNERS = {
    "args": EngineArgs,
    "defaults": EngineArgs,
    "vllm_config": VllmConfig,
    "config": VllmConfig,
    "cache_config": CacheConfig,
    "compilation_config": CompilationConfig,
    "model_config": ModelConfig,
    "parallel_config": ParallelConfig,
    "scheduler_config": SchedulerConfig,
    "limits": SchedulerConfig,
    "request": Request,
    "prefill_stats": PrefillStats,
    "block_pool": BlockPool,
    "schedule": SchedulerOutput,
    "rest": SchedulerOutput,
    "stats": SchedulerStats,
    "params": SamplingParams,
    "taken": PrefixCacheStats,
}
# Where the name does not tell.
OWNERS_BY_ATTRIBUTE = {
    "scheduler_stats": EngineCoreOutputs,
    "running_lora_adapters": SchedulerStats,
    "kv_connector_output": ModelRunnerOutput,
    "kv_connector_stats": KVConnectorOutput,
    "_pause_state": Scheduler,
    "dequeue": MessageQueue,
    "error": RequestFuncOutput,
    "timeout_graceful_shutdown": uvicorn.Config,
}
NOT_VLLMS = {"name_or_path", "excepthook", "ranks", "offloads"}  # transformers', Python's and our own


def fields_of(cls):
    """None unless the class is a record."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return getattr(cls, "__struct_fields__", getattr(cls, "_fields", None))


def attributes_of(cls):
    assigned = re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(cls))
    return {*assigned, *(fields_of(cls) or ())}


def nodes(kind):
    return [node for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, kind)]


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: message.__name__)
def test_a_message_has_exactly_the_fields_that_we_know(message):
    assert sorted(fields_of(message)) == sorted(" ".join(MESSAGES[message]).split())


@pytest.mark.parametrize(
    "message", [LogprobsLists, LogprobsTensors, GrammarOutput, DraftTokenIds, RequestError, KVEventBatch]
)
def test_the_fields_that_we_pass_by_position_keep_their_order(message):
    filled = MESSAGES[message][0].split()
    assert list(fields_of(message))[: len(filled)] == filled


def test_every_message_that_the_plugin_builds_or_extends_is_listed():
    imports = [node for node in nodes(ast.ImportFrom) if node.module.split(".")[0] == "vllm"]
    modules = {alias.name: node.module for node in imports for alias in node.names}
    uses = [node.func for node in nodes(ast.Call)] + [base for node in nodes(ast.ClassDef) for base in node.bases]
    names = {ast.unparse(use) for use in uses} & modules.keys()
    used = {getattr(importlib.import_module(modules[name]), name) for name in names}
    records = {cls for cls in used if fields_of(cls) is not None}
    settings = {cls for cls in records if cls.__module__.startswith(("vllm.config", "vllm.engine.arg_utils"))}
    assert EngineCoreOutputs in records
    assert records - settings - MESSAGES.keys() == set()


def test_every_attribute_that_we_overwrite_exists():
    """Python would make a new one without a word."""
    assigned = [node for node in nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)]
    ours = {node.attr for node in assigned if ast.unparse(node.value) == "self"}
    ours |= {ast.unparse(node.target) for node in nodes(ast.AnnAssign)}
    app_state = re.findall(r"app\.state\.(\w+) = ", inspect.getsource(launcher))
    unknown = set()
    for node in assigned:
        name = ast.unparse(node.value).split(".")[-1]
        if name == "self" or node.attr in NOT_VLLMS:
            continue
        owner = OWNERS_BY_ATTRIBUTE.get(node.attr) or OWNERS.get(name)
        known = app_state if name == "state" else {*attributes_of(owner), *vars(owner)} if owner else ours
        if node.attr not in known:
            unknown.add(ast.unparse(node))
    assert not unknown
    assert {"num_gpu_blocks", "kv_cache_size_tokens", "kv_cache_max_concurrency"} <= attributes_of(CacheConfig)


def test_the_rank_scheduler_overwrites_the_attributes_that_it_means_to_and_no_others():
    overwritten = """
        max_num_encoder_input_tokens encoder_cache_manager model_uses_mrope kv_cache_manager
        need_mamba_block_aligned_split defer_block_free _spec_decode_step_blocks
    """
    ours = attributes_of(RankScheduler) | attributes_of(HookedScheduler)
    assert ours & attributes_of(Scheduler) == set(overwritten.split())
