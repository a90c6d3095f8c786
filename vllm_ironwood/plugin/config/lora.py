"""Checks the LoRA flags, and the adapters of --lora-modules, which vLLM would open only after the model has loaded."""

from argparse import Namespace
from collections import Counter

from vllm import envs
from vllm.engine.arg_utils import EngineArgs

from vllm_ironwood.checkpoint.adapters.read import check_adapter
from vllm_ironwood.plugin.config.refusals import Refusals
from vllm_ironwood.plugin.worker.adapter_access import adapter_access
from vllm_ironwood.specs import ModelSpec

LIMITS = ("max_loras", "max_lora_rank", "max_cpu_loras")


def refuse_bad_lora_flags(args: EngineArgs, command_line: Namespace | None, refusals: Refusals) -> None:
    names = Counter(module.name for module in _modules(command_line))
    if not args.enable_lora:
        given = [name for name in LIMITS if getattr(args, name) not in (None, getattr(EngineArgs, name))]
        for name in given + ["lora_modules"] * bool(names):
            refusals.add(f"LoRA is off; remove --{name.replace('_', '-')}, or pass --enable-lora.")
    served = args.served_model_name or args.model
    for name, count in names.items():
        if count > 1 or name in ([served] if isinstance(served, str) else served):
            refusals.add(f"{name!r} in --lora-modules also names the model or another adapter; give it its own name.")
    if envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING and (getattr(command_line, "api_server_count", None) or 1) > 1:
        refusals.add(
            "An adapter that is loaded at run time would be known to only one of the API servers; "
            "pass --api-server-count 1, or unset VLLM_ALLOW_RUNTIME_LORA_UPDATING."
        )


def refuse_bad_adapters(args: EngineArgs, command_line: Namespace | None, model: ModelSpec, refusals: Refusals) -> None:
    access = adapter_access(cache_dir=args.download_dir, token=args.hf_token)
    for module in _modules(command_line) if args.enable_lora else ():
        with refusals.gathering():
            check_adapter(module.path, model, access, max_rank=args.max_lora_rank)


def _modules(command_line: Namespace | None) -> list:
    return getattr(command_line, "lora_modules", None) or []
