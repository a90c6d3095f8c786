"""vLLM's sampling parameters as the runner's. The others are applied by vLLM, or refused (`request_support.py`)."""

import random

from vllm.sampling_params import SamplingParams

from vllm_ironwood.runner.plan import Sampling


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
