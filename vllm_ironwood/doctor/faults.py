"""What went wrong with a kernel, and the setting that works around it."""

import json
import shlex
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from vllm_ironwood.costs.collectives import DEVICE_COUNTS
from vllm_ironwood.costs.gated_delta import VMEM_REMEDY
from vllm_ironwood.specs import OPERATIONS, Deployment, KernelChoice, Operation

type Workaround = Literal["reference", "unchecked"]

CAUSE_CHARACTERS = 1500  # the compiler may quote a whole kernel


@dataclass(frozen=True)
class Fault:
    kernel: Operation
    text: str
    workaround: Workaround = "reference"  # "unchecked" if the reference or the check failed, and not the kernel


class CheckFailed(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.text)
        self.fault = fault


def describe(cause: BaseException) -> str:
    """A kernel's remedy names its argument, and a server's user needs the flag."""
    text = "".join(traceback.format_exception_only(cause)).strip()
    return text.replace(VMEM_REMEDY, "use --dtype bfloat16")[:CAUSE_CHARACTERS]


def refusal(faults: Iterable[Fault], deployment: Deployment, settings: Mapping[str, Any]) -> str:
    """`settings` are the user's --additional-config."""
    faults = list(dict.fromkeys(faults))
    workarounds = [(fault.kernel, fault.workaround) for fault in faults]
    if ("all_to_all", "reference") in workarounds and deployment.devices > DEVICE_COUNTS[-1]:
        workarounds.append(("reduce_scatter", "reference"))  # which takes over, and whose kernel cannot span so many
    lines = [
        *dict.fromkeys(fault.text for fault in faults),
        f"To go on, start again with {flag_for(workarounds, deployment.kernel_choice, settings)}",
        "Please run `ironwood doctor` and attach its report to a bug.",
    ]
    return "\n".join(lines)


def flag_for(
    workarounds: Iterable[tuple[Operation, Workaround]], choice: KernelChoice, settings: Mapping[str, Any]
) -> str:
    """The whole flag, since a second --additional-config would replace the first."""
    wanted = set(workarounds)
    references = tuple(one for one in OPERATIONS if one in choice.references or (one, "reference") in wanted)
    unchecked = (one for one in OPERATIONS if one in choice.unchecked or (one, "unchecked") in wanted)
    choice = replace(choice, references=references, unchecked=tuple(one for one in unchecked if one not in references))
    return f"--additional-config {shlex.quote(json.dumps({**settings, 'kernels': choice.setting()}))}"
