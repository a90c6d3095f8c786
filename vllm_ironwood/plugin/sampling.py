"""vLLM's sampling parameters as ours. Each one is applied here, applied by vLLM, or refused."""

import math
import random

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from vllm_ironwood.plugin.connector.params import check_params
from vllm_ironwood.runner.plan import Sampling

# By field, what to do instead.
UNSUPPORTED = {
    "logprob_token_ids": "ask for logprobs instead",
    "prompt_logprob_token_ids": "ask for prompt_logprobs instead",
    "thinking_token_budget": "limit the answer with max_tokens instead",
}


def refuse_unsupported(params: SamplingParams) -> None:
    """vLLM answers the error with HTTP 400."""
    for name, remedy in UNSUPPORTED.items():
        value = getattr(params, name)
        if value is not None and not (isinstance(value, dict | list) and not value):
            raise VLLMValidationError(f"vllm-ironwood does not support {name}; {remedy}.", parameter=name)
    if not all(bias < math.inf for bias in (params.logit_bias or {}).values()):
        raise VLLMValidationError("logit_bias holds NaN or infinity; use -100 to 100.", parameter="logit_bias")
    _check_extra_args(params)


def _check_extra_args(params: SamplingParams) -> None:
    for name, value in (params.extra_args or {}).items():
        if name != "kv_transfer_params":
            remedy = "remove vllm_xargs and ec_transfer_params"
            raise VLLMValidationError(f"vllm-ironwood does not support extra_args; {remedy}.", parameter="extra_args")
        try:
            check_params(value, max_tokens=params.max_tokens)
        except ValueError as fault:
            raise VLLMValidationError(str(fault), parameter=name) from None


def sampling_of(params: SamplingParams, seeds: random.Random) -> Sampling:
    """A request without a seed gets one from `seeds`."""
    return Sampling(
        seed=seeds.getrandbits(64) if params.seed is None else params.seed,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        logit_bias=params.logit_bias or {},
        allowed_token_ids=params.allowed_token_ids or (),
        bad_words=params.bad_words_token_ids or (),
        min_tokens=params.min_tokens,
        stop_token_ids=params.all_stop_token_ids,
        has_grammar=params.structured_outputs is not None,
        wants_logprobs=params.logprobs is not None,
        prompt_logprobs=params.prompt_logprobs,
        prompt_logprobs_start=params.prompt_logprob_start or 0,
    )
