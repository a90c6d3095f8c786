"""A kernel that passed its check can still fail in a step's program, where it meets other shapes."""

import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import jax

from vllm_ironwood.doctor.case import kernels_of
from vllm_ironwood.doctor.deadline import deadline
from vllm_ironwood.doctor.faults import Fault, describe, refusal
from vllm_ironwood.kernels.select import FOLDERS
from vllm_ironwood.log import logger
from vllm_ironwood.specs import OPERATIONS, Deployment, Operation

WARM_UP_SECONDS = 600
# What the compiler calls an operation's Pallas calls, where that is not the operation's name.
CALLS: dict[Operation, str] = {
    "project": r"\w+_projection",
    "gated_delta": r"gated_delta_\w+",
    "paged_attention": "attention|attention_append",
    "routed_experts": "routed_experts|row_sum",
}


@contextmanager
def naming_kernels(deployment: Deployment, settings: Mapping[str, Any]) -> Iterator[None]:
    """An error that comes from a kernel gains the kernel's name and a workaround. Any other passes."""
    try:
        yield
    except Exception as error:
        if not (kernels := _kernels_behind(error, deployment)):
            raise
        text = f"A program failed in the {' or '.join(kernels)} kernel: {describe(error)}"
        raise ValueError(refusal([Fault(kernel, text) for kernel in kernels], deployment, settings)) from error


@contextmanager
def watching_warm_up(deployment: Deployment, settings: Mapping[str, Any]) -> Iterator[None]:
    """A program runs all the kernels, so if it hangs or halts without naming one, all are suspect."""
    kernels = kernels_of(deployment) if deployment.kernels == "pallas" else []

    def suspect_all(what: str) -> str:
        text = f"The programs' first run {what}\nAny of these kernels may be the cause: {', '.join(kernels)}."
        return refusal([Fault(kernel, text) for kernel in kernels], deployment, settings)

    def on_timeout() -> None:
        logger.error("%s", suspect_all(f"did not end within {WARM_UP_SECONDS} s."))

    try:
        with deadline(WARM_UP_SECONDS, on_timeout) if kernels else nullcontext(), naming_kernels(deployment, settings):
            yield
    except jax.errors.JaxRuntimeError as error:
        if not kernels or "RESOURCE_EXHAUSTED" in str(error):
            raise
        raise ValueError(suspect_all(f"failed: {describe(error)}")) from error


def _kernels_behind(error: Exception, deployment: Deployment) -> list[Operation]:
    """Python's and Mosaic's errors point into a kernel's folder, and XLA's quote its call."""
    text = "".join(traceback.format_exception(error))
    if "memory space hbm" in text:  # it lists the largest arrays, whoever made them
        return []

    def is_named(operation: Operation) -> bool:
        in_source = rf"/kernels/{FOLDERS[operation]}/(?!reference\.py)"
        in_program = rf"%({CALLS.get(operation, operation)})[.\d]* = "
        return bool(re.search(f"{in_source}|{in_program}", text))

    return [operation for operation in OPERATIONS if deployment.uses_kernel(operation) and is_named(operation)]
