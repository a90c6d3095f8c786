"""The docs' tables that follow from the prices in `costs/`. They are bounds and projections, not timings.

python -m benchmarks.prices [--simulate]
"""

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from benchmarks.cases import attention, gated_delta, turboquant
from benchmarks.schedule import Case
from benchmarks.serving import cases as serving
from tests.flagship import MXFP4_CONFIG, NVFP4_CONFIG
from vllm_ironwood.costs.kernel_prices import AttentionPrices, ExpertPrices, GatedDeltaPrices
from vllm_ironwood.costs.layout import choose_layout
from vllm_ironwood.costs.prices import Chunk, Prices, RankLoad, StepLoad
from vllm_ironwood.costs.service import Load, Service
from vllm_ironwood.costs.work import Work, added_up
from vllm_ironwood.planning.calibration import FLAGSHIP, calibrate
from vllm_ironwood.planning.checkpoint import Checkpoint
from vllm_ironwood.planning.published import ACCEPTANCE_LENGTHS, CHIPS, SHORTEST_FRACTION
from vllm_ironwood.planning.setup import Setup
from vllm_ironwood.specs import (
    FLAGSHIP_CONFIG,
    FP8_CONFIG,
    PACKED_ROWS,
    Deployment,
    Layout,
    Precision,
    layouts_for,
    read_model,
    round_up,
)

RESULTS = Path(__file__).parent / "results"
HOST = Layout(8)
CONTEXT = 5120  # as in `benchmarks/step.py`

# Each case's weights, precision, real tokens and padded tokens, as in `cases/experts.py` and `cases/variants.py`.
EXPERT_CASES: dict[str, tuple[dict, Precision, int, int]] = {
    "moe_decode": (FP8_CONFIG, "fast", 512, 512),
    "moe_prefill": (FP8_CONFIG, "fast", 8192, 8192),
    "moe_decode_8": (FP8_CONFIG, "fast", 8, 128),
    "moe_decode_tp8": (FP8_CONFIG, "fast", 8, 16),
    "moe_prefill_checkpoint_sparse_cores": (FP8_CONFIG, "checkpoint", 8192, 8192),
    "moe_decode_fp4": (NVFP4_CONFIG, "fast", 512, 512),
    "moe_decode_fp4_checkpoint": (NVFP4_CONFIG, "checkpoint", 512, 512),
    "moe_prefill_fp4": (NVFP4_CONFIG, "fast", 8192, 8192),
    "moe_prefill_fp4_checkpoint": (NVFP4_CONFIG, "checkpoint", 8192, 8192),
    "moe_decode_mxfp4": (MXFP4_CONFIG, "fast", 512, 512),
    "moe_decode_mxfp4_checkpoint": (MXFP4_CONFIG, "checkpoint", 512, 512),
}
KERNELS = {"gdn": "Gated delta", "attention": "Attention", "moe": "Routed experts"}  # by a case's first word

Rows = list[list[str]]


class Simulated(NamedTuple):
    tokens_per_second: float
    first_token_seconds: float  # the mean
    service: Service  # the plan's account of the same load


def flagship(layout: Layout = HOST, *, max_num_seqs: int = 64, drafts: int = 0) -> Deployment:
    """The FP8 397B with FP8 pages, at `precision: fast`."""
    return Setup(FLAGSHIP, layout, "fp8", "fast", drafts).deployment(max_num_seqs)


def recorded_bounds() -> dict[str, float]:
    """In seconds, by case."""
    files = (RESULTS / f"{name}.json" for name in ("kernels", "variants", "turboquant"))
    rows = (row for file in files for row in json.loads(file.read_text()))
    return {row["case"]: row.get("ours", row)["bound_us"] / 1e6 for row in rows}


def kernel_work() -> dict[str, Work]:
    """The price of each recorded case that the server could run under uniform routing."""
    work = {case.name: _gated_delta_work(case) for case in gated_delta.cases()}
    work |= {case.name: _attention_work(case) for case in attention.cases() + turboquant.cases()}
    for name, (config, precision, tokens, padded_tokens) in EXPERT_CASES.items():
        checkpoint = Checkpoint("", read_model(FLAGSHIP_CONFIG | {"quantization_config": config}))
        deployment = Setup(checkpoint, HOST, "fp8", precision).deployment(64)
        work[name] = ExpertPrices.of(deployment).work(tokens, padded_tokens)
    return work


def decode_step(deployment: Deployment, *, requests: int, context: int) -> StepLoad:
    seqs = requests / deployment.ranks
    bucket = deployment.bucket_for(seqs * deployment.decode_tokens)
    return StepLoad(bucket, [RankLoad(seqs, seqs * context)] * deployment.ranks)


def decode_step_bytes(deployment: Deployment, *, requests: int, context: int) -> float:
    """What the prices take one device to move, unless weights or pages wait to be unpacked."""
    work = Prices.of(deployment).work(decode_step(deployment, requests=requests, context=context))
    return sum(work.hbm.values()) * deployment.chip.hbm_bytes_per_second


def error_rows() -> Rows:
    bounds = recorded_bounds()
    errors = {name: added_up(work) / bounds[name] - 1 for name, work in kernel_work().items()}
    rows = []
    for prefix, kernel in KERNELS.items():
        own = {name: error for name, error in errors.items() if name.startswith(prefix)}
        worst = max(own, key=lambda name: abs(own[name]))
        headline = [f"{own[f'{prefix}_{step}']:+.1%}" for step in ("decode", "prefill")]
        rows.append([kernel, *headline, str(len(own)), f"{own[worst]:+.1%}, `{worst}`"])
    return rows


def step_rows() -> Rows:
    rows = []
    for name, deployment, step in _steps():
        prices = (Prices.of(deployment, measured_links=measured) for measured in (False, True))
        rows.append([name, *(f"{1e3 * one.seconds(step):.1f}" for one in prices)])
    return rows


def calibration_rows() -> Rows:
    rows: dict[tuple, list[str]] = {}
    for one in calibrate().comparisons:
        point = one.point
        row = rows.setdefault(point, [f"{point.input_tokens:,} + {point.output_tokens:,}", str(point.concurrency)])
        row += [f"{one.published:,.0f}", f"{one.error:+.0%}"]
    return list(rows.values())


def layout_rows() -> Rows:
    rows = []
    for precision in ("balanced", "fast"):
        for requests in (8, 64, 256, 512):
            plans = {}
            for layout in layouts_for(FLAGSHIP.model, HOST.devices):
                setup = Setup(FLAGSHIP, layout, "fp8", precision)
                max_num_seqs = requests // layout.ranks
                plans[setup.deployment(max_num_seqs)] = setup.memory(max_num_seqs, tokens=FLAGSHIP.model.max_positions)
            chosen, reason = choose_layout(plans, requests=requests)
            rows.append([precision, str(chosen.layout), reason])
    return rows


def chunk_rows() -> Rows:
    rows = []
    contexts = (50_000, 100_000, 262_144, 500_000, 1_000_000)
    for max_num_seqs in (64, 12):
        prices = Prices.of(Setup(FLAGSHIP, HOST, "fp8").deployment(max_num_seqs))
        columns = [[f"{max_num_seqs}: chunk size", "Its step, in decode steps", "The same for a chunk of 1,024"]]
        for context in contexts:
            tokens = prices.most_prefill_tokens(context)
            steps = (prices.full_prefill_seconds(size, context) for size in (tokens, 1024))
            columns.append([f"{tokens:,}", *(f"{step / prices.full_decode_seconds(context):.1f}" for step in steps)])
        rows += map(list, zip(*columns, strict=True))
    return [["Tokens before the chunk", *(f"{context:,}" for context in contexts)], *rows]


def simulate(case: serving.Case, *, holds: bool, split_ranks: int) -> Simulated:
    """Run a steady load through the real scheduler."""
    from benchmarks.serving.clients import Clients  # vLLM reads its variables on import
    from tests.plugin.virtual_server import VirtualServer

    flags = f"-dp {case.layout.ranks} -tp {case.layout.tp} --prefill-context-parallel-size {split_ranks} {case.flags}"
    server = VirtualServer(flags if holds else f"{flags} --no-enable-prefill-hold")
    result = Clients(case, server).run()
    mean = (1 + SHORTEST_FRACTION) / 2
    lengths = round(mean * case.input_tokens), round(mean * case.output_tokens)
    load = Load(*lengths, case.clients, acceptance_length=ACCEPTANCE_LENGTHS[server.deployment.drafts])
    service = Service.of(server.deployment, load, running=case.clients, holds=holds)
    return Simulated(CHIPS * result.tokens_per_chip_second, result.mean_first_token_seconds, service)


def simulation_rows() -> Rows:
    """The errors in throughput and then in the first token: with no hold, with it, and with splitting too."""
    rows = []
    for case in serving.CASES:
        if not case.is_staggered:
            continue
        policies = (False, 1), (True, 1), (True, case.layout.ranks)
        runs = [simulate(case, holds=holds, split_ranks=split_ranks) for holds, split_ranks in policies]
        speeds = [run.service.tokens_per_second(added_up) / run.tokens_per_second for run in runs]
        waits = [run.service.first_token_seconds(added_up) / run.first_token_seconds for run in runs]
        load = f"{case.clients} of {case.input_tokens:,} + {case.output_tokens:,}"
        if serving.DRAFTS in case.flags:
            load += ", with 3 drafts"
        rows.append([load, str(case.layout), *(f"{ratio - 1:+z.0%}" for ratio in speeds + waits)])
    return rows


def _steps() -> Iterator[tuple[str, Deployment, StepLoad]]:
    for name, deployment, requests in [
        ("512 requests decode", flagship(), 512),
        ("256 requests decode", flagship(), 256),
        ("256 requests decode, with 3 draft tokens", flagship(drafts=3), 256),
        ("8 requests decode, under TP 8", flagship(Layout(1, 8), max_num_seqs=8), 8),
    ]:
        yield name, deployment, decode_step(deployment, requests=requests, context=CONTEXT)
    mixed = RankLoad(64, 64 * CONTEXT, [Chunk(960, 4096)])
    yield "512 requests decode, and each rank prefills 960 tokens after 4,096", flagship(), StepLoad(1024, [mixed] * 8)
    slices = [RankLoad(slice=Chunk(1024, 46_000 + 1024 * rank)) for rank in range(8)]
    split = replace(flagship(), split_ranks=8)
    yield "One chunk of 8,192 tokens after 46,000, split over all ranks", split, StepLoad(1024, slices)


def _rank_load(case: Case) -> tuple[RankLoad, int]:
    """With the tokens of each decode. The cases' prompts are all longer than a decode."""
    seqs = list(map(Chunk, case.workload["lengths"], case.workload["contexts"]))
    decodes = [seq for seq in seqs if seq.tokens <= 4]
    load = RankLoad(len(decodes), sum(seq.context for seq in decodes), seqs[len(decodes) :])
    return load, int(decodes[0].tokens) if decodes else 1


def _gated_delta_work(case: Case) -> Work:
    load, decode_tokens = _rank_load(case)
    tp = FLAGSHIP.model.delta_net.value_heads // case.workload["heads"][1]
    deployment = flagship(Layout(HOST.devices // tp, tp), drafts=decode_tokens - 1)
    recurrent = replace(deployment.recurrent, state_dtype=case.workload["state_dtype"])
    return GatedDeltaPrices.of(replace(deployment, recurrent=recurrent)).work(load.decodes, load.chunks)


def _attention_work(case: Case) -> Work:
    load, decode_tokens = _rank_load(case)
    tp = FLAGSHIP.model.attention.heads // case.workload["heads"][0]
    deployment = flagship(Layout(HOST.devices // tp, tp))
    prices = AttentionPrices.of(
        replace(deployment, paged=replace(deployment.paged, dtype=case.workload["cache_dtype"]))
    )
    bucket = round_up(sum(case.workload["lengths"]), PACKED_ROWS)
    return prices.work(load.decodes, load.keys, load.chunks, decode_tokens, bucket)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prices", description=__doc__.partition("\n")[0])
    parser.add_argument("--simulate", action="store_true", help="compare the plan with the scheduler; takes minutes")
    if parser.parse_args().simulate:
        os.environ.update(VLLM_PLUGINS="ironwood", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", VLLM_LOGGING_LEVEL="ERROR")
        table = tabulate(simulation_rows(), tablefmt="github", disable_numparse=True)
        print(f"plan.md, Against the scheduler\n\n{table}")
        return
    for title, rows in [
        ("performance.md, Prices: errors against the kernels' bounds", error_rows),
        ("performance.md, Prices: steps, in ms, by arithmetic and with measured collectives", step_rows),
        ("plan.md, Calibration", calibration_rows),
        ("layouts.md, The default", layout_rows),
        ("agents.md, Long contexts", chunk_rows),
    ]:
        print(f"{title}\n\n{tabulate(rows(), tablefmt='github', disable_numparse=True)}\n")
    calibration = calibrate()
    print(
        f"plan.md: {calibration.efficiency}; held-out error {calibration.mean_error:.1%} on average and "
        f"{calibration.worst_error:+.1%} at worst; tie factors {calibration.tie_factor:.2f} and "
        f"{calibration.worst_underestimate:.2f}"
    )
    moved = decode_step_bytes(flagship(), requests=512, context=CONTEXT)
    print(f"performance.md, The whole step: the cost model predicts {moved / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
