"""Refuses a request whose sampling parameters we would ignore, or that could not reach the engine."""

import copy
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from vllm_ironwood.plugin.config.support import Support
from vllm_ironwood.plugin.server.request_support import NEUTRAL, SAMPLING, STRUCTURED_OUTPUTS
from vllm_ironwood.plugin.transfer.handover.params import check_params

LARGEST_BIAS = float(np.finfo(np.float32).max)
_DECODER = msgspec.msgpack.Decoder(SamplingParams, dec_hook=lambda _, value: value)


def refuse_unsupported(params: SamplingParams) -> None:
    """vLLM answers the error with HTTP 400."""
    refuse_fields({name: getattr(params, name) for name in params.__struct_fields__}, SAMPLING)
    if params.structured_outputs:
        refuse_fields(vars(params.structured_outputs), STRUCTURED_OUTPUTS)
    if not all(bias <= LARGEST_BIAS for bias in (params.logit_bias or {}).values()):
        raise VLLMValidationError("logit_bias is NaN or too large; use -100 to 100.", parameter="logit_bias")
    _check_extra_args(params)
    _check_arrival(params)
    if params.seed is not None and params.seed + params.n > 2**64:  # vLLM adds each answer's index to the seed
        raise VLLMValidationError(f"The seeds of {params.n} answers pass 64 bits; lower seed.", parameter="seed")


def refuse_fields(values: Mapping[str, Any], support: Support) -> None:
    for name, remedy in support.why_refused.items():
        if asks_for_something(name, values.get(name)):
            raise VLLMValidationError(f"vllm-ironwood does not support {name}; {remedy}.", parameter=name)


def asks_for_something(name: str, value: Any) -> bool:
    """Clients often send every field that they know, each with a value that turns it off."""
    if isinstance(value, bool | int | float):
        return value not in NEUTRAL.get(name, (0,))
    return value is not None and not (isinstance(value, dict | list | str) and not value)


def _check_arrival(params: SamplingParams) -> None:
    """vLLM checks the types only as its engine decodes a request, and a failure there ends the engine's input."""
    params = copy.copy(params)
    params.prompt_logprob_token_ids = None  # vLLM has checked it, and made an array of it
    try:
        _DECODER.decode(msgspec.msgpack.encode(params, enc_hook=_as_number))
    except (msgspec.MsgspecError, OverflowError, TypeError, UnicodeError) as fault:
        raise VLLMValidationError(
            f"The sampling parameters cannot reach the engine: {fault}. "
            "Give each its own type, with integers of 64 bits at most and text that is valid Unicode."
        ) from None


def _as_number(value: Any) -> Any:
    if not isinstance(value, np.generic):
        raise TypeError(f"one holds a {type(value).__name__}")
    return value.item()


def _check_extra_args(params: SamplingParams) -> None:
    for name, value in (params.extra_args or {}).items():
        if name != "kv_transfer_params":
            remedy = "remove vllm_xargs and ec_transfer_params"
            raise VLLMValidationError(f"vllm-ironwood does not support extra_args; {remedy}.", parameter="extra_args")
        try:
            check_params(value, max_tokens=params.max_tokens)
        except ValueError as fault:
            raise VLLMValidationError(str(fault), parameter=name) from None
