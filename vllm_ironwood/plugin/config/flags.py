"""Refuses those of vLLM's flags that we would otherwise ignore, and drops the harmless ones."""

import dataclasses
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from vllm.config import EPLBConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.utils import is_cloud_storage
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_ironwood.checkpoint.streamer import check_installed
from vllm_ironwood.plugin.config.flag_support import ENGINE, FRONTEND, NESTED
from vllm_ironwood.plugin.config.refusals import Refusals
from vllm_ironwood.plugin.internals.api_key import checked_keys
from vllm_ironwood.specs.quantization_config import check_quantization

LOAD_FORMATS = ("auto", "safetensors", "runai_streamer", "dummy")
MAX_LOGPROBS = 128
ON_BY_DEFAULT = ("enable_prefill_hold", "enable_prefix_caching")


def refuse_unsupported(args: EngineArgs, refusals: Refusals) -> None:
    already_true = {
        "distributed_executor_backend": ("uni", "mp"),
        "data_parallel_size_local": (max(args.data_parallel_size // max(args.nnodes, 1), 1),),
        "eplb_config": (EPLBConfig(num_redundant_experts=0),),  # what the first process leaves for the API servers
    }
    for name, value in _changed(args, EngineArgs(model=args.model)).items():
        # Turning off what we lack is no request for it.
        if name in ENGINE.why_refused and value is not False and value not in already_true.get(name, ()):
            refusals.add(f"Remove {_flag(name)}: in vllm-ironwood {ENGINE.why_refused[name]}.")
    for name, support in NESTED.items():
        for key in _given_keys(getattr(args, name)):
            if key in support.why_refused:
                refusals.add(f"Remove {key!r} from {_flag(name)}: in vllm-ironwood {support.why_refused[key]}.")
            elif key not in support.names:
                refusals.add(f"Remove {key!r} from {_flag(name)}: vLLM has no such key.")
    refusals.add(*_faults_in_values(args))
    with refusals.gathering():
        if args.quantization is not None:
            check_quantization(args.quantization)
    with refusals.gathering():
        if args.load_format == "runai_streamer":
            check_installed(args.model)


def refuse_unsupported_in_frontend(command_line: Namespace, refusals: Refusals) -> None:
    from vllm.entrypoints.common.cli_args import FrontendArgs  # `LLM()` has no use for the API server's modules

    with refusals.gathering():
        checked_keys(getattr(command_line, "api_key", None))
    for name, reason in FRONTEND.why_refused.items():
        default = getattr(FrontendArgs, name, None)
        if getattr(command_line, name, None) not in (default, None, default or False):
            refusals.add(f"Remove {_flag(f'no_{name}' if default is True else name)}: in vllm-ironwood {reason}.")


def restore_false_flags(args: EngineArgs, argv: Sequence[str]) -> None:
    """`vllm serve` drops `KEY: false` from its --config file, which would leave on what is on by default here."""
    if "--config" not in argv[:-1]:
        return
    spellings = {f"--no-{key}": name for name in ON_BY_DEFAULT for key in (name, name.replace("_", "-"))}
    parser = FlexibleArgumentParser()
    parser.add_argument(*spellings)
    for word in parser.load_config_file(argv[argv.index("--config") + 1]):
        if word in spellings and getattr(args, spellings[word]) is None:
            setattr(args, spellings[word], False)


def drop_hints(args: EngineArgs) -> list[str]:
    """Give the harmless flags their defaults, so that vLLM does not act on them, and return those that had others."""
    defaults = EngineArgs(model=args.model)
    if args.mm_processor_cache_type != "shm":  # the default name is random, so it cannot be told from a choice
        defaults.mm_shm_cache_buffer_name = args.mm_shm_cache_buffer_name
    hints = [name for name in _changed(args, defaults) if name in ENGINE.harmless_names]
    for name in hints:
        setattr(args, name, getattr(defaults, name))
    for name, support in NESTED.items():
        config = getattr(args, name)
        if keys := [key for key in _given_keys(config) if key in support.harmless_names]:
            setattr(args, name, _without(config, keys))
            hints += [f"{name}.{key}" for key in keys]
    return [_flag(name) for name in hints if name != "mm_shm_cache_buffer_name"]


def _faults_in_values(args: EngineArgs) -> Iterator[str]:
    if args.load_format not in LOAD_FORMATS:
        yield f"vllm-ironwood cannot use --load-format {args.load_format}; use {', '.join(LOAD_FORMATS)}."
    if not 0 <= args.max_logprobs <= MAX_LOGPROBS:
        yield f"vllm-ironwood cannot use --max-logprobs {args.max_logprobs}; use 0 to {MAX_LOGPROBS}."
    if args.runner not in ("auto", "generate") or args.convert not in ("auto", "none"):
        yield "Remove --runner and --convert: vllm-ironwood only generates text."
    if is_cloud_storage(args.model) and args.load_format == "safetensors":
        yield f"Remove --load-format safetensors: only the streamer can read {args.model}."
    if is_cloud_storage(args.model) and args.revision:
        yield f"Remove --revision: {args.model} is a bucket, which has none."
    if _given_keys(args.kv_events_config).get("enable_kv_cache_events") and args.enable_prefix_caching is False:
        yield "Only cached prefixes are announced; remove --kv-events-config or --no-enable-prefix-caching."
    if (profiler := _given_keys(args.profiler_config).get("profiler", "torch")) != "torch":
        yield f'vllm-ironwood lacks the profiler {profiler!r}; name "torch", which gives a JAX trace.'


def _changed(given: Any, defaults: Any) -> dict[str, Any]:
    """The fields in which one dataclass differs from another. None stands for the default."""
    values = {field.name: getattr(given, field.name) for field in dataclasses.fields(defaults) if field.init}
    return {name: value for name, value in values.items() if value is not None and value != getattr(defaults, name)}


def _given_keys(config: Any) -> dict[str, Any]:
    """vLLM has parsed some of its nested configs by now, and left others as dictionaries."""
    if isinstance(config, dict):
        return {key.replace("-", "_"): value for key, value in config.items() if value is not None}
    return {} if config is None else _changed(config, type(config)())


def _without(config: Any, keys: list[str]) -> Any:
    if isinstance(config, dict):
        return {key: value for key, value in _given_keys(config).items() if key not in keys}
    return dataclasses.replace(config, **{key: getattr(type(config)(), key) for key in keys})


def _flag(name: str) -> str:
    field, dot, key = name.partition(".")
    return f"--{field.replace('_', '-')}{dot}{key}"
