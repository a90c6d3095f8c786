"""What went wrong with a kernel, and the setting that goes on without it."""

import json
import shlex
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from vllm_ironwood.costs.collectives import DEVICE_COUNTS
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.kernel_choice import OPERATIONS, KernelChoice, Operation

type WayOn = Literal["reference", "unchecked"]

CAUSE_CHARACTERS = 1500  # the compiler may quote a whole kernel


@dataclass(frozen=True)
class Fault:
    kernel: Operation
    text: str
    way_on: WayOn = "reference"  # if it is the reference or the check that failed, the reference is no way on


class CheckFailed(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.text)
        self.fault = fault


def describe(cause: BaseException) -> str:
    return "".join(traceback.format_exception_only(cause)).strip()[:CAUSE_CHARACTERS]


def refusal(faults: Iterable[Fault], deployment: Deployment, settings: Mapping[str, Any]) -> str:
    """`settings` are the user's --additional-config."""
    faults = list(dict.fromkeys(faults))
    ways_on = [(fault.kernel, fault.way_on) for fault in faults]
    if ("all_to_all", "reference") in ways_on and deployment.devices > DEVICE_COUNTS[-1]:
        ways_on.append(("reduce_scatter", "reference"))  # which takes over, and whose kernel cannot span so many
    lines = [
        *dict.fromkeys(fault.text for fault in faults),
        f"To go on, start again with {flag_for(ways_on, deployment.kernel_choice, settings)}",
        "Please run `ironwood doctor` and attach its report to a bug.",
    ]
    return "\n".join(lines)


def flag_for(ways_on: Iterable[tuple[Operation, WayOn]], choice: KernelChoice, settings: Mapping[str, Any]) -> str:
    """The whole flag, since a second --additional-config would replace the first."""
    wanted = set(ways_on)
    references = tuple(one for one in OPERATIONS if one in choice.references or (one, "reference") in wanted)
    unchecked = (one for one in OPERATIONS if one in choice.unchecked or (one, "unchecked") in wanted)
    choice = replace(choice, references=references, unchecked=tuple(one for one in unchecked if one not in references))
    return f"--additional-config {shlex.quote(json.dumps({**settings, 'kernels': choice.setting()}))}"
