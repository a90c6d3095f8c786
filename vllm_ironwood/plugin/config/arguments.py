"""Checks vLLM's arguments and makes them suit us, before vLLM builds its configuration from them."""

import sys
from argparse import Namespace
from functools import partial

from vllm.engine.arg_utils import EngineArgs

from vllm_ironwood.plugin.cache.backends import asked_dtype, refuse_other_layouts
from vllm_ironwood.plugin.config import flags, hf_config, lora, sizes
from vllm_ironwood.plugin.config.processor_settings import refuse_oversized_settings
from vllm_ironwood.plugin.config.refusals import Refusals
from vllm_ironwood.plugin.config.settings import Settings
from vllm_ironwood.plugin.config.speculation import refuse_other_speculation
from vllm_ironwood.plugin.internals.buckets import fetch_from_buckets
from vllm_ironwood.plugin.transfer.settings import choose_connector, refuse_bad_transfers
from vllm_ironwood.specs import Layout


def adapt_arguments(args: EngineArgs, command_line: Namespace | None, *, headless: bool) -> None:
    """Raise one ValueError for every fault that shows without the devices and the weights."""
    refusals = Refusals()
    if command_line:
        flags.refuse_unsupported_in_frontend(command_line, refusals)
        flags.restore_false_flags(args, sys.argv)
    flags.refuse_unsupported(args, refusals)
    hints = flags.drop_hints(args)
    args.mm_device_do_normalize = False  # the processor then does it, with the checkpoint's own mean and spread
    if args.enable_prefix_caching is None:
        args.enable_prefix_caching = True
    refuse_other_layouts(args, refusals)
    refuse_other_speculation(args, refusals)
    refuse_bad_transfers(args, refusals)
    lora.refuse_bad_lora_flags(args, command_line, refusals)
    sizes.refuse_bad_sizes(args, refusals, headless=headless)
    sizes.settle_prefill_hold(args, refusals)
    layout = _read_settings(args, refusals)
    with refusals.gathering():
        fetch_from_buckets(args)
        model = hf_config.standardise(args)
        if model.vision:
            refuse_oversized_settings(args, model.vision, refusals)
        lora.refuse_bad_adapters(args, command_line, model, refusals)
        with refusals.gathering():
            hf_config.check_length(args.max_model_len or 0, model)
        if layout:
            layout.check(model, split_ranks=max(args.prefill_context_parallel_size, 1))
    refusals.raise_together()
    choose_connector(args)
    sizes.set_sizes_aside(args, hints=hints)


def _read_settings(args: EngineArgs, refusals: Refusals) -> Layout | None:
    """Return the layout that is asked for, if --additional-config is sound."""
    if not isinstance(args.additional_config, dict):
        refusals.add("--additional-config must be a JSON object.")
    elif min(args.data_parallel_size, args.tensor_parallel_size) > 0:
        given = dict(args.additional_config)
        set_aside = given.pop(sizes.KEY, None)  # by an earlier process
        read = partial(
            Settings.read,
            sizes=sizes.Sizes(**set_aside) if set_aside else sizes.Sizes.of(args),
            is_float32=asked_dtype(args) == "float32",
            caches_prefixes=args.enable_prefix_caching,
        )
        for key, value in given.items():  # a reading stops at its first fault
            with refusals.gathering():
                read({key: value})
        with refusals.gathering():
            return read(given).layout
    return None
