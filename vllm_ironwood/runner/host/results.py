"""A step's results, on their way from the devices."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array

from vllm_ironwood.runner.host.packing import PackedStep
from vllm_ironwood.runner.host.prompt_logprobs import record_rounds
from vllm_ironwood.runner.plan import NO_TOKEN, NOT_A_NUMBER, Logprobs, StepResult


@dataclass(frozen=True)
class PendingResult:
    """It holds all that it needs, since later steps may have changed the request table by the time it is read."""

    step: PackedStep
    failed_prefills: Array  # by request index
    sampled: Sequence[Array]  # for each token of a decode, by request index
    logprobs: Sequence[Logprobs]  # likewise, or none
    prompt_rounds: dict[int, Logprobs]

    def __post_init__(self) -> None:
        jax.copy_to_host_async(self._arrays)

    @property
    def _arrays(self) -> tuple:
        return self.failed_prefills, self.sampled, self.logprobs, self.prompt_rounds

    def wait(self) -> StepResult:
        """Call it in the order of the steps."""
        step = self.step
        failed_prefills, sampled, logprobs, rounds = jax.device_get(self._arrays)
        tokens = np.stack(sampled, axis=1)[step.req_indices]
        tokens[failed_prefills[step.req_indices] > 0] = NOT_A_NUMBER
        # A failure after an accepted draft may lie past the answer's end. If not, the next step meets it first.
        failed = np.flatnonzero((tokens[:, 0] == NO_TOKEN) | (tokens[:, 0] == NOT_A_NUMBER))
        failures = {step.request_ids[seq]: int(tokens[seq, 0]) for seq in failed}
        prompt_logprobs = record_rounds(step.prompt_chunks, rounds, max_num_seqs=step.batch.req_indices.shape[1])
        columns = [np.stack(column, axis=1)[step.req_indices] for column in zip(*logprobs, strict=True)]
        token_ids = tokens.tolist()
        for seq in np.flatnonzero(tokens.min(axis=1) < 0).tolist():
            token_ids[seq] = [token for token in token_ids[seq] if token >= 0]
        return StepResult(
            token_ids=token_ids,
            logprobs=Logprobs(*(column.reshape(-1, *column.shape[2:]) for column in columns)) if columns else None,
            prompt_logprobs={request: own for request, own in prompt_logprobs.items() if request not in failures},
            failures=failures,
        )
