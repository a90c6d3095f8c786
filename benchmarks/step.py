"""Walks the compiled 397B programs of a decode step, and lists what each operation moves on one device.

    VLLM_PLUGINS=ironwood python -m benchmarks.step

XLA's operations are sized from their operands. A Pallas call's bytes and cycles are those of its compiled schedule, for
a case that has this step's load. The sampler is followed on its ordinary path, and every draft is accepted. The
precision is `fast`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tabulate import tabulate

from benchmarks.cases import attention, experts, gated_delta
from benchmarks.machine import ironwood_mesh
from benchmarks.prices import decode_step_bytes
from benchmarks.schedule import CYCLES_PER_SECOND, Case, measure
from tests.compile import traffic
from tests.compile.hlo_arrays import results_of
from tests.compile.traffic import butterfly_link_bytes, tree_link_bytes
from tests.deployments import deploy
from tests.flagship import FAST, serve_flagship
from vllm_ironwood.compilation.hlo import Operation, parse, walk
from vllm_ironwood.costs.memory import expert_bytes, held_bytes, weight_bytes
from vllm_ironwood.costs.xla_prices import layer_weights
from vllm_ironwood.kernels.all_reduce.pallas import Butterfly
from vllm_ironwood.kernels.reduce_scatter.tree import Tree
from vllm_ironwood.plugin.config.deployment import size_pools
from vllm_ironwood.runner.programs import Signatures, define_programs
from vllm_ironwood.specs.chip import TPU7X
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.layout import Layout
from vllm_ironwood.specs.weights import EMBEDDING

CONTEXT = 5120
DEVICES = 8
REPLAY_TOKENS = 16
REARRANGING = "copies, transposes and conversions"


@dataclass(frozen=True)
class Cost:
    hbm_bytes: float = 0
    flops: float = 0
    link_bytes: float = 0  # on the busiest link, one way
    seconds: float = 0  # the bound, which leaves the links out

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        return Cost(
            *(mine + times * theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def seconds_with_links(self) -> float:
        return self.seconds + self.link_bytes / TPU7X.link_bytes_per_second


def kernel_costs(num_seqs: int, tokens: int, *, bucket: int, tp: int = 1) -> dict[str, Cost]:
    """For one call of each kernel, when a rank of `tp` devices decodes `num_seqs` sequences of `tokens` each."""
    waiting = range(tokens - 1, REPLAY_TOKENS - tokens + 1, tokens)
    spread = max(len(waiting) // num_seqs, 1)  # so that even among a few sequences one writes its state
    fills = [waiting[(seq * spread + spread - 1) % len(waiting)] for seq in range(num_seqs)]
    ranks = DEVICES // tp
    step = gated_delta.Step(fills, decode_tokens=tokens, layout=gated_delta.layout_of_shard(tp))
    cases = [
        gated_delta.step_case("", "", step),
        attention.decode_case("", "", [CONTEXT - tokens] * num_seqs, tokens=tokens, tp=tp),
        experts.expert_case("", "", tokens=ranks * bucket, real_tokens=ranks * num_seqs * tokens),
    ]
    return {name: cost for case in cases for name, cost in _calls(case)}


def _calls(case: Case) -> Iterator[tuple[str, Cost]]:
    calls = [operation for operation in measure(case).schedule.operations if operation.kernel]
    for call in calls:
        if call.traced_bytes is None:
            raise RuntimeError(f"The DMAs of {call.kernel} cannot be traced.")
        flops = (case.bf16_flops + case.fp8_flops) * (call is max(calls, key=lambda call: call.cycles))
        seconds = max(call.traced_bytes / TPU7X.hbm_bytes_per_second, call.cycles / CYCLES_PER_SECOND)
        yield str(call.kernel), Cost(call.traced_bytes, flops, seconds=seconds)


def _first_branches(operations: list[Operation]) -> list[Operation]:
    """The program with only the first branch of each conditional, which is the one that `lax.cond` takes on False."""

    def pruned(operation: Operation) -> Operation:
        callees = operation.callees[:1] if operation.opcode == "conditional" else operation.callees
        return replace(operation, callees=tuple(map(_first_branches, callees)))

    return [operation if operation.opcode == "fusion" else pruned(operation) for operation in operations]


def costs_of(program: list[Operation], kernels: Mapping[str, Cost]) -> dict[str, Cost]:
    """By kind of operation."""
    totals: dict[str, Cost] = {}
    for operation, runs in walk(_first_branches(program)):
        kind = operation.kernel or operation.collective
        cost = kernels.get(operation.kernel or "")
        if operation.kernel in ("reduce_scatter", "all_reduce"):
            moved = sum(
                array.nbytes for array in (*results_of(operation.operands[0]), *results_of(operation)) if array.in_hbm
            )
            result = results_of(operation)[0]
            scatters = operation.kernel == "reduce_scatter"
            whole = butterfly_link_bytes(Butterfly(DEVICES, result.shape[-1]), result.nbytes)
            busiest = max(tree_link_bytes(Tree(DEVICES), result.nbytes).values()) if scatters else whole
            cost = Cost(moved, 0, busiest, moved / TPU7X.hbm_bytes_per_second)
        elif not operation.kernel:
            moved = traffic.hbm_bytes(operation)
            work = traffic.flops(operation)
            seconds = max(moved / TPU7X.hbm_bytes_per_second, work / TPU7X.fp8_flops_per_second)
            cost = Cost(moved, work, traffic.link_bytes(operation, devices=DEVICES), seconds)
            kind = kind or (
                "XLA matmuls" if work else REARRANGING if traffic.only_rearranges(operation) else "other XLA work"
            )
        assert kind and cost, f"no case runs {operation.kernel}"
        totals[kind] = totals.get(kind, Cost()).plus(cost, runs)
    return totals


class Steps:
    """One deployment's decode steps."""

    def __init__(self, flags: str) -> None:
        config = serve_flagship(f"--kv-cache-dtype fp8 {FAST} {flags}".split())
        self.deployment, mesh = deploy(config, list(ironwood_mesh(DEVICES).devices.flat))
        memory = size_pools(config, self.deployment, on_tpu=True)
        shapes = Signatures.of(self.deployment, mesh, pages=memory.pages, state_slots=memory.state_slots)
        self._definitions = define_programs(self.deployment, mesh, shapes)
        self._programs: dict[str, list[Operation]] = {}

    def report(self, requests: int) -> Cost:
        deployment = self.deployment
        num_seqs = requests // self.deployment.ranks
        tokens = self.deployment.decode_tokens
        bucket = next(bucket for bucket in deployment.token_buckets if bucket >= num_seqs * tokens)
        kernels = kernel_costs(num_seqs, tokens, bucket=bucket, tp=deployment.layout.tp)
        # The sampler's loop runs once for each token of a sequence.
        runs = {f"forward_{bucket}": (1, kernels), "sample": (tokens, {})}
        if deployment.drafts:
            runs |= {
                f"draft_keys_{bucket}": (1, kernels),
                "draft": (1, kernel_costs(num_seqs, 1, bucket=deployment.max_num_seqs)),
            }
        table = []
        total = Cost()
        rearranged = 0.0
        for name, (times, own_kernels) in runs.items():
            if name not in self._programs:
                self._programs[name] = parse(self._definitions[name]().compile().as_text() or "")
            for kind, once in costs_of(self._programs[name], own_kernels).items():
                cost = Cost().plus(once, times)
                total = total.plus(once, times)
                rearranged += cost.hbm_bytes * (kind == REARRANGING)
                table.append(
                    (name, kind, cost.hbm_bytes / 1e9, cost.flops / 1e9, cost.link_bytes / 1e6, cost.seconds * 1e3)
                )
        headers = ("program", "operation", "HBM, GB", "GFLOP", "busiest link, MB", "bound, ms")
        predicted = decode_step_bytes(deployment, requests=requests, context=CONTEXT)
        print(f"\n{requests} requests at {CONTEXT:,} tokens, {deployment.layout}, {deployment.drafts} drafts\n")
        print(tabulate(sorted(table, key=lambda row: -row[2]), headers, floatfmt=".2f"))
        print(f"\n{total.hbm_bytes / 1e9:.1f} GB, of which {rearranged / total.hbm_bytes:.1%} are {REARRANGING}.")
        print(f"costs/ predicts {predicted / 1e9:.1f} GB.")
        print(
            f"The bound is {total.seconds * 1e3:.1f} ms, or {total.seconds_with_links * 1e3:.1f} with the links.",
            flush=True,
        )
        return total


def least_step_bytes(deployment: Deployment, *, requests: int, context: int, active_experts: float) -> float:
    """A device's even part of what any design must read: each weight that is used, each state and each key, once.

    `active_experts` is how many of its experts have a token in each layer.
    """
    model = deployment.model
    paged = replace(deployment.paged, kv_heads=model.attention.kv_heads)
    whole = replace(deployment, layout=Layout(1))
    dense = held_bytes(whole, layer_weights(whole)) - expert_bytes(whole) + weight_bytes(whole, under=EMBEDDING)
    state = deployment.recurrent.state_slot_arrays(1)["states"].nbytes * deployment.layout.tp
    keys = context * paged.page_bytes / paged.page_tokens
    experts = active_experts * expert_bytes(whole) / model.experts.count if model.experts else 0
    return experts + (dense + requests * (state + keys)) / deployment.devices


def few_requests(requests: int = 8) -> float:
    """Return the bytes moved, over the least. That counts the very experts that the case's routing activates."""
    steps = Steps("-tp 8")
    moved = steps.report(requests).hbm_bytes
    counts = experts.routed_counts(16, real_tokens=requests)
    least = least_step_bytes(
        steps.deployment, requests=requests, context=CONTEXT, active_experts=sum(map(bool, counts))
    )
    print(f"They must move {least / 1e9:.2f} GB, and move {moved / 1e9:.2f} GB, or {moved / least:.3f} times that.")
    return moved / least


def main() -> None:
    few_requests()
    plain = Steps("-dp 8")
    plain.report(512)
    without = plain.report(256)
    with_drafts = Steps("-dp 8 --spec-method mtp --spec-tokens 3").report(256)
    ratios = with_drafts.seconds / without.seconds, with_drafts.seconds_with_links / without.seconds_with_links
    print("\nDrafts multiply the bound by {:.2f}, or {:.2f} with the links.".format(*ratios))


if __name__ == "__main__":
    main()
