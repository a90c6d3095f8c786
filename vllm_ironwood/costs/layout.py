"""Chooses a layout by projecting each one's throughput. It rests on the steps' prices, and is no measurement.

Ranks step together, so while some prefill the others wait, which the prefill hold only lessens. Each also reads the
dense weights for itself. Fewer ranks avoid both, but add collectives to every layer, and hold KV heads twice or more.
"""

from collections.abc import Mapping
from dataclasses import replace

from vllm_ironwood.costs.dispatch import HOST_DEVICES
from vllm_ironwood.costs.memory import MemoryPlan, requests_that_fit
from vllm_ironwood.costs.service import Load, Service
from vllm_ironwood.costs.work import added_up
from vllm_ironwood.specs import Deployment

PROMPT_TOKENS = 8192  # with the next, the load of the published benchmarks
ANSWER_TOKENS = 1024
CLEAR_LEAD = 1.25  # a smaller gap between two bounds says nothing of the hardware


def choose_layout(
    candidates: Mapping[Deployment, MemoryPlan], *, requests: int, holds: bool = True
) -> tuple[Deployment, str]:
    """Return the one with the most ranks, unless another is clearly faster; and the reason.

    `holds` is whether the prefill hold is on.
    A rank spans hosts only if nothing else fits: its collectives' delays would count most, and they are not modelled.
    """
    within_hosts = {one: plan for one, plan in candidates.items() if one.layout.tp <= HOST_DEVICES}
    others = "no other whose ranks stay within a host" if 0 < len(within_hosts) < len(candidates) else "no other"
    candidates = within_hosts or candidates
    usual = max(candidates, key=lambda deployment: deployment.ranks)
    tokens = PROMPT_TOKENS + ANSWER_TOKENS
    room = {deployment: requests_that_fit(deployment, plan, tokens=tokens) for deployment, plan in candidates.items()}
    # Less room counts against a layout. More does not count for it, since real requests may well be shorter.
    running = {deployment: max(min(requests, room[deployment], room[usual]), 1) for deployment in candidates}
    if len(running) == 1:
        advice = "; a lower --max-num-seqs would leave more room for pages" if running[usual] < requests else ""
        capacity = f"{running[usual]:,} of {requests:,} requests of {tokens:,} tokens"
        return usual, f"{others} fits. It holds {capacity}{advice}"
    speeds = {}
    for deployment, count in running.items():
        load = Load(PROMPT_TOKENS, ANSWER_TOKENS, count)
        service = Service.of(replace(deployment, drafts=0), load, running=count, holds=holds)
        speeds[deployment] = service.tokens_per_second(added_up)
    fastest = max(speeds, key=speeds.__getitem__)
    chosen = fastest if speeds[fastest] >= CLEAR_LEAD * speeds[usual] else usual
    ratios = ", ".join(
        f"{deployment.layout} {speeds[deployment] / speeds[usual]:.2f} ({count:,} at once)"
        for deployment, count in running.items()
    )
    return chosen, (
        f"for {requests:,} requests of {PROMPT_TOKENS:,} + {ANSWER_TOKENS:,} tokens, the projected throughput is as "
        f"{ratios}; it takes {CLEAR_LEAD} to prefer fewer ranks"
    )
