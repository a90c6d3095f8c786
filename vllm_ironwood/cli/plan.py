"""`ironwood plan`: what fits, projected speed and cost, and the command to serve it."""

import argparse
import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tabulate import tabulate

from vllm_ironwood.costs.dispatch import HOST_DEVICES
from vllm_ironwood.costs.precision import why_not_usual
from vllm_ironwood.costs.service import Load
from vllm_ironwood.figures import figure
from vllm_ironwood.planning.advice import Plan, make_plan
from vllm_ironwood.planning.calibration import FITTED_LAYOUT
from vllm_ironwood.planning.checkpoint import read_checkpoint
from vllm_ironwood.planning.options import Misfit, Option, Question, Range
from vllm_ironwood.planning.published import ACCEPTANCE_LENGTHS, CHIPS, PEER, PEER_PRECISION
from vllm_ironwood.planning.setup import PAGE_DTYPES, Setup
from vllm_ironwood.specs import CODECS, GIB, TPU7X, Layout

FORMAT_VERSION = 1
WIDTH = 120
LEADER = {  # by `Option.goals`
    "met": "the cheapest option that meets the goals",
    "possible": "the option nearest to the goals, which none meets unless it beats the peer's efficiency",
    "missed": "the option nearest to the goals, which all miss even at the hardware's bound",
}
TIE_BREAK = (
    "it has the formats that are listed first, and with those the best projection. Another may well be ahead: "
    "`ironwood pilot` can measure that."
)


def run_plan(args: argparse.Namespace) -> None:
    plan = make_plan(_question(args))
    print(json.dumps(_as_json(plan), indent=1) if args.json else "\n\n".join(_as_text(plan)))


def _question(args: argparse.Namespace) -> Question:
    acceptance = args.acceptance_length or ACCEPTANCE_LENGTHS[args.drafts]
    served = {"with_vision": not args.language_model_only, "with_draft": bool(args.drafts)}
    return Question(
        checkpoints=[read_checkpoint(name, **served, quantization=args.quantization) for name in args.models],
        load=Load(args.input_tokens, args.output_tokens, args.concurrency, args.cache_hit_rate, acceptance),
        chips=args.chips,
        dollars_per_chip_hour=args.price,
        first_token_seconds=args.first_token_seconds,
        tokens_per_second_per_user=args.tokens_per_second_per_user,
        precisions=list(dict.fromkeys(args.precision)),
        kv_cache_dtypes=list(PAGE_DTYPES if "all" in args.kv_cache_dtype else dict.fromkeys(args.kv_cache_dtype)),
        drafts=args.drafts,
        memory_fraction=args.gpu_memory_utilization,
        split_ranks=args.prefill_context_parallel_size,
    )


def _as_text(plan: Plan) -> Iterator[str]:
    question = plan.question
    load = question.load
    chosen = plan.chosen
    drafts = f", {question.drafts} drafts giving {load.acceptance_length:g} tokens a step" if question.drafts else ""
    models = " and ".join(f"{one.name} ({one.weights})" for one in question.checkpoints)
    yield _fill(
        f"{models} on {plan.chips} Ironwood chip(s) at "
        f"${question.dollars_per_chip_hour:.2f} a chip-hour: concurrency {load.concurrency:,}, with "
        f"{load.input_tokens:,} tokens in and {load.output_tokens:,} out, {load.cache_hit_rate:.0%} cached{drafts}."
    )
    budget = question.memory_fraction * TPU7X.hbm_bytes / GIB
    yield f"Memory of one device, in GiB of the {budget:.1f} that it may use\n{_memory_table(plan)}"
    yield (
        "PROJECTIONS, not measurements. Each runs from the peer's published efficiency to the hardware's bound.\n"
        + _speed_table(plan)
    )
    yield "\n".join(_fill(f"- {note}", indent="  ") for note in _notes(plan))
    names = ", ".join(f"{heading} {name}" for heading, name in _names(chosen.setup, question).items())
    if len(plan.leaders) > 1:
        yield _fill(_tie(plan))
    advice = f"Recommended: {names}. {_reason(plan)}"
    if (most := plan.within_goals) is not None:
        reach = f"with up to {most:,} requests at once" if most else "at no concurrency"
        advice += f" At the slow end it meets the goals {reach}"
        max_num_seqs = -(-most // chosen.setup.layout.ranks)
        advice += f", given --max-num-seqs {max_num_seqs}." if max_num_seqs > chosen.max_num_seqs else "."
    if (waiting := load.concurrency - chosen.projection.running) > 0:
        advice += f" {waiting:,} of the requests wait in the queue; more --chips would hold more."
    yield _fill(advice)
    yield chosen.setup.command(chosen.max_num_seqs, chosen.memory)


def _tie(plan: Plan) -> str:
    *others, last = map(str, plan.leading_layouts)
    rivals = f"{', '.join(others)} and {last}" if others else f"formats under {last}"
    cheaper = ", or cheaper" if plan.near_misses else ""
    tie = (
        f"A tie between {rivals}. The {len(plan.leaders)} rows marked = are within the projection's error, a factor "
        f"of {plan.calibration.tie_factor:.2f}, of {_leader(plan)}{cheaper}.{_queues_left_out(plan)}"
    )
    if count := len(plan.near_misses):
        tie += (
            f" Of the marked rows, {count} would miss the goals at the slow end, but by less than the projection's "
            f"worst underestimate, a factor of {plan.calibration.worst_underestimate:.2f}."
        )
    return tie


def _reason(plan: Plan) -> str:
    if len(plan.leaders) == 1:
        return f"It is {_leader(plan)}.{_queues_left_out(plan)}"
    among = "those in the tie that meet the goals" if plan.near_misses else "the tie"
    return f"Of {among}, {TIE_BREAK}"


def _leader(plan: Plan) -> str:
    return "the cheapest option" if plan.within_goals is None else LEADER[plan.chosen.goals]


def _queues_left_out(plan: Plan) -> str:
    waits = [one.projection.running < plan.question.load.concurrency for one in (plan.chosen, *plan.fitting)]
    leaves_out_queues = plan.chosen.goals == "met" and not waits[0] and any(waits)
    return " That leaves aside options in which requests wait in the queue." if leaves_out_queues else ""


def _memory_table(plan: Plan) -> str:
    def row(option: Option | Misfit) -> dict[str, str]:
        memory = option.memory
        parts = {
            "weights": memory.weight_bytes,
            "programs": memory.reserve_bytes,
            "per-request buffers": memory.request_bytes,
            "states": memory.state_slots * memory.state_slot_bytes,
            "page pool": memory.pages * memory.page_bytes,
        }
        most = f"{option.most_requests:,}" if isinstance(option, Option) else "does not fit"
        sizes = {name: f"{size / GIB:.1f}" for name, size in parts.items()}
        return _names(option.setup, plan.question) | sizes | {"most requests": most}

    return _table(plan, list(map(row, plan.options)))


def _speed_table(plan: Plan) -> str:
    def span(ends: Range) -> str:
        return " - ".join(figure(float(f"{end:.3g}")) for end in (ends.slow, ends.bound))

    def row(option: Option) -> dict[str, str]:
        projection = option.projection
        cells = {
            "running": f"{projection.running:,}",
            "decode is\nbound by": projection.decode_bound_by,
            "prefill is\nbound by": projection.prefill_bound_by,
            "tokens/s per\nchip, in + out": span(projection.tokens_per_second_per_chip),
            "tokens/s\nper user": span(projection.tokens_per_second_per_user),
            "first\ntoken, s": span(projection.first_token_seconds),
            "$ per million\nin + out": span(projection.dollars_per_million_tokens),
        }
        goals = {} if plan.within_goals is None else {"goals": option.goals}
        mark = {"": "=" if option in plan.leaders else ""} if len(plan.leaders) > 1 else {}
        return _names(option.setup, plan.question) | mark | cells | goals

    return _table(plan, list(map(row, plan.fitting)))


def _table(plan: Plan, rows: Sequence[dict[str, str]]) -> str:
    names = _names(plan.chosen.setup, plan.question)
    sides = ["left" if heading in names else "right" for heading in rows[0]]
    return tabulate(rows, "keys", disable_numparse=True, colalign=sides)


def _names(setup: Setup, question: Question) -> dict[str, str]:
    """By heading. What all options have in common is left out."""
    return {
        **({"checkpoint": Path(setup.checkpoint.name).name} if len(question.checkpoints) > 1 else {}),
        **({"precision": setup.precision} if question.precisions else {}),
        "pages": "bf16" if setup.kv_cache_dtype == "auto" else setup.kv_cache_dtype,
        "layout": str(setup.layout),
    }


def _notes(plan: Plan) -> Iterator[str]:
    calibration = plan.calibration
    efficiency = calibration.efficiency
    held_out = len(calibration.held_out)
    yield (
        f"The slow end takes {efficiency.hbm:.0%} of HBM's peak and {efficiency.matrix_and_links:.0%} of the matrix "
        f"units' and links', fitted to vllm-torchtpu's {len(calibration.comparisons) - held_out} published runs under "
        f"{FITTED_LAYOUT}. On its other {held_out} the throughput is off by {calibration.mean_error:.0%} on average "
        f"and {calibration.worst_error:+.0%} at worst. It {'finds' if calibration.finds_flip else 'misses'} the flip "
        f"from TP 8 to DP 8, but misjudges one layout against another by a factor of up to "
        f"{calibration.tie_factor:.2f}, so a smaller lead counts as a tie. Those runs have no prefill hold, so its "
        "gain is projected from our scheduler alone. This plugin has not been timed on a TPU, and may fall below the "
        "range."
    )
    chosen = plan.chosen.setup
    levels = [point.concurrency for point in PEER]
    differences = {
        "model": not calibration.covers(chosen.checkpoint.model),
        "precision": bool(chosen.checkpoint.model.quantization.method) and chosen.precision != PEER_PRECISION,
        "number of chips": plan.chips != CHIPS,
        "concurrency": not min(levels) <= plan.question.load.concurrency <= max(levels),
        "length": plan.question.load.tokens > max(point.input_tokens + point.output_tokens for point in PEER),
        "use of the cache": plan.question.load.cache_hit_rate > 0,
        "use of drafts": chosen.drafts > 0,
        "splitting of prompts": chosen.split_ranks > 1,
    }
    if beyond := [name for name, differs in differences.items() if differs]:
        yield f"The published runs differ from this load in {', '.join(beyond)}, so the error may well be larger."
    yield (
        "The first token counts any queueing and the prefill hold, at evenly spread arrivals. "
        "Prompts that meet on a rank, as in a burst, add to it."
    )
    if chosen.split_ranks > 1:
        yield (
            f"Prompts are split over {chosen.split_ranks} ranks where that is faster, and the memory for it is under "
            '"programs". No TPU compiler has built these programs, so their memory and speed are estimates. '
            "Check that they compile with `ironwood compile` and the flags below."
        )
    if plan.question.load.cache_hit_rate and plan.chosen.projection.running < plan.question.load.concurrency:
        yield "The pages hold only the running requests. The others need --kv-offloading-size for this hit rate."
    if not plan.question.precisions and (forced := why_not_usual(chosen.deployment(1))):
        yield f"{forced}."
    if chosen.kv_cache_dtype in CODECS:
        yield "TurboQuant pages can cost recall. Compare quality with `ironwood pilot` before relying on them."
    if chosen.layout.devices > HOST_DEVICES:
        yield "On each other host, run the command with its own --node-rank, and --headless."


def _as_json(plan: Plan) -> dict[str, Any]:
    def sizes(layout: Layout) -> dict[str, int]:
        return {"data_parallel_size": layout.ranks, "tensor_parallel_size": layout.tp}

    def described(option: Option | Misfit) -> dict[str, Any]:
        setup = option.setup
        facts = {
            "model": setup.checkpoint.name,
            "layout": sizes(setup.layout),
            "weights": setup.checkpoint.weights,
            "precision": setup.precision,
            "kv_cache_dtype": setup.kv_cache_dtype,
            "fits": isinstance(option, Option),
            "leading": option in plan.leaders,
            "memory": option.memory.as_json(),
        }
        if isinstance(option, Misfit):
            return facts
        return facts | {
            "most_requests": option.most_requests,
            "projection": asdict(option.projection) | {"goals": option.goals},
            "command": setup.command(option.max_num_seqs, option.memory),
        }

    calibration = plan.calibration
    question = vars(plan.question) | {"load": asdict(plan.question.load)}
    question["memory_share"] = question.pop("memory_fraction")  # its spelling in format version 1
    question["prefill_context_parallel_size"] = question.pop("split_ranks")
    question["precisions"] = plan.question.precisions or list(dict.fromkeys(o.setup.precision for o in plan.options))
    return {
        "format_version": FORMAT_VERSION,
        "question": question | {"checkpoints": [one.name for one in plan.question.checkpoints], "chips": plan.chips},
        "options": list(map(described, plan.options)),
        "calibration": {
            "efficiency": asdict(calibration.efficiency),
            "mean_error": calibration.mean_error,
            "worst_error": calibration.worst_error,
            "tie_factor": calibration.tie_factor,
            "finds_flip": calibration.finds_flip,
            "points": [
                one.point._asdict()
                | {"layout": str(one.layout), "fitted": one.layout == FITTED_LAYOUT, "published": one.published}
                | {"projected": one.projected, "bound": one.bound}
                for one in calibration.comparisons
            ],
        },
        "notes": list(_notes(plan)),
        "leading_layouts": list(map(sizes, plan.leading_layouts)),
        "tie": _tie(plan) if len(plan.leaders) > 1 else None,
        "recommended": described(plan.chosen)
        | {"concurrency_within_goals": plan.within_goals, "reason": _reason(plan)},
    }


def _fill(text: str, *, indent: str = "") -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)
