"""The platform: vLLM's hooks for configuration and for requests. Every process runs them, so none uses a device."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_ironwood.plugin.internals import callers

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class IronwoodPlatform(Platform):
    """vLLM loads this class while its own modules are half imported, so the hooks import ours as they run."""

    _enum = PlatformEnum.OOT  # PlatformEnum.TPU would import Google's plugin
    device_name = device_type = "cpu"  # where torch tensors are: they never reach the TPU

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    def is_tpu(self) -> bool:
        """`LLM()` takes a data_parallel_size only on a TPU. Other callers would go on to import Google's plugin."""
        return callers.is_called_by_llm()

    def is_cpu(self) -> bool:
        """On any other platform an engine that exits empties torch's accelerator cache, which a CPU build refuses."""
        return callers.is_called_at_exit()

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's compiled GPU kernels are not needed."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "ironwood"

    @classmethod
    def device_count(cls) -> int:
        """vLLM takes this for the number of workers on a host."""
        return 1

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """torch has no device to choose."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: VllmConfig) -> str:
        return "vllm_ironwood.plugin.internals.cache_config.TwoGroups"

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """`EngineArgs` calls this just before it fills in vLLM's defaults, for `vllm serve` and `LLM()` alike.

        No later hook can tell a default from a choice, and this one is passed nothing, so it looks at its caller.
        """
        from vllm_ironwood.plugin.internals.tracebacks import show_refusals_plainly

        if parser is None:
            from vllm_ironwood.plugin.config.arguments import adapt_arguments

            args, headless = callers.engine_args_of_caller()
            if callers.llm_was_not_given("enable_prefill_hold"):
                args.enable_prefill_hold = None
            adapt_arguments(args, callers.command_line_of_caller(), headless=headless)
        else:
            show_refusals_plainly()
            parser.set_defaults(enable_prefill_hold=None)  # vLLM's False would look like --no-enable-prefill-hold
            # Several API servers would give up on the engine after ten minutes, in the middle of a first download.
            os.environ.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", str(24 * 3600))

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode

        vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        """vLLM may call this again on its own result."""
        from vllm_ironwood.plugin.cache.backends import GQA
        from vllm_ironwood.plugin.config.devices import avoid_forking_jax
        from vllm_ironwood.plugin.config.hf_config import model_spec
        from vllm_ironwood.plugin.config.settings import Settings

        if vllm_config.model_config is None:
            return
        avoid_forking_jax()
        vllm_config.parallel_config.enable_expert_parallel = False  # experts are spread with or without it
        if Settings.of(vllm_config).sizes.kv_cache_dtype == "auto":
            vllm_config.cache_config.cache_dtype = "auto"
        model = model_spec(vllm_config)
        vllm_config.cache_config.block_size = GQA.get_class().layout(vllm_config, model).page_tokens
        vllm_config.parallel_config.worker_cls = "vllm_ironwood.plugin.worker.worker.IronwoodWorker"
        vllm_config.scheduler_config.scheduler_cls = "vllm_ironwood.plugin.scheduling.scheduler.DataParallelScheduler"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from vllm_ironwood.plugin.server.sampling_params import refuse_unsupported

        refuse_unsupported(params)
