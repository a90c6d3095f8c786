"""Records the tokens that change nothing but a request's length, which is nearly all of them.

vLLM asks some forty questions about each token. What is left after these few goes to it unchanged.
"""

import copy
from collections import defaultdict

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus


def record_decoded_tokens(
    requests: dict[str, Request], schedule: SchedulerOutput, output: ModelRunnerOutput, *, max_model_len: int
) -> tuple[dict[int, list[EngineCoreOutput]], SchedulerOutput]:
    """For an async step without drafts. Return what to tell each client, and the rest of the schedule."""
    told: dict[int, list[EngineCoreOutput]] = defaultdict(list)
    rest = copy.copy(schedule)
    rest.num_scheduled_tokens = {}
    for (name, count), tokens in zip(schedule.num_scheduled_tokens.items(), output.sampled_token_ids, strict=True):
        request = requests.get(name)
        if request is None or len(tokens) != 1 or not _is_routine(request, tokens[0], max_model_len):
            rest.num_scheduled_tokens[name] = count
            continue
        request.num_in_flight_tokens -= count
        request.num_output_placeholders -= 1
        request.num_output_placeholder_steps -= 1
        request.append_output_token_ids(tokens[0])
        told[request.client_index].append(EngineCoreOutput(name, tokens, trace_headers=request.trace_headers))
    return told, rest


def _is_routine(request: Request, token: int, max_model_len: int) -> bool:
    params, length = request.sampling_params, request.num_tokens + 1
    return (
        request.status is RequestStatus.RUNNING
        and not (request.num_stale_output_tokens or request.events)  # either follows a preemption
        and request.num_prompt_tokens + 1 < length < request.num_prompt_tokens + request.max_tokens
        and length < max_model_len
        and token != params.eos_token_id
        and token not in params.stop_token_ids_set
        and params.logprobs is params.repetition_detection is request.structured_output_request is None
    )
