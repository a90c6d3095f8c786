"""Records the tokens that change nothing but a request's length, which is nearly all of them.

vLLM asks some forty questions about each token, and at 512 requests takes about as long as the bound on the devices'
step. Any token that fails the few questions here goes to vLLM unchanged.
"""

import copy
from collections import defaultdict

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ironwood.plugin.internals.checks import require

require(Request, "num_in_flight_tokens", "num_output_placeholders", "num_output_placeholder_steps")
require(Request, "num_stale_output_tokens")


class FastAsyncScheduler(AsyncScheduler):
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if self.num_spec_tokens or not scheduler_output.num_scheduled_tokens:
            return super().update_from_output(scheduler_output, model_runner_output)
        by_client: dict[int, list[EngineCoreOutput]] = defaultdict(list)
        rest = copy.copy(scheduler_output)
        rest.num_scheduled_tokens = {}
        sampled = model_runner_output.sampled_token_ids
        for (request_id, count), tokens in zip(scheduler_output.num_scheduled_tokens.items(), sampled, strict=True):
            request = self.requests.get(request_id)
            if request is None or len(tokens) != 1 or not _only_grows(request, tokens[0], self.max_model_len):
                rest.num_scheduled_tokens[request_id] = count
                continue
            request.num_in_flight_tokens -= count
            request.num_output_placeholders -= 1
            request.num_output_placeholder_steps -= 1
            request.append_output_token_ids(tokens[0])
            output = EngineCoreOutput(request_id, tokens, trace_headers=request.trace_headers)
            by_client[request.client_index].append(output)
        outputs = super().update_from_output(rest, model_runner_output)
        for client, recorded in by_client.items():
            outputs.setdefault(client, EngineCoreOutputs()).outputs.extend(recorded)
        return outputs


def _only_grows(request: Request, token: int, max_model_len: int) -> bool:
    length = request.num_tokens + 1
    return (
        request.status is RequestStatus.RUNNING
        and not (request.num_stale_output_tokens or request.events)  # either follows a preemption
        and 1 < length - request.num_prompt_tokens < request.max_tokens
        and length < max_model_len
        and token != request.sampling_params.eos_token_id
        and token not in request.sampling_params.stop_token_ids_set
        and request.sampling_params.num_logprobs is None
        and request.sampling_params.repetition_detection is None
        and request.structured_output_request is None
    )
