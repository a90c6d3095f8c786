"""The command line of `ironwood plan`."""

import argparse
import math
from typing import get_args

from vllm_ironwood.planning.options import SLICE_CHIPS
from vllm_ironwood.planning.published import ACCEPTANCE_LENGTHS
from vllm_ironwood.planning.setup import PAGE_DTYPES, VLLM_MEMORY_FRACTION
from vllm_ironwood.specs import Precision

ON_DEMAND_DOLLARS = 12.0  # for a chip-hour: Google's list price in October 2026
USUAL_PAGES = ("auto", "fp8", "turboquant_k8v4")


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="a folder or a hub name; give several to compare")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")

    add = parser.add_argument_group("the load").add_argument
    add("--input-tokens", metavar="N", type=positive, default=8192, help="of a request; default: %(default)s")
    add("--output-tokens", metavar="N", type=positive, default=1024, help="default: %(default)s")
    add("--concurrency", metavar="N", type=positive, default=256, help="requests at once; default: %(default)s")
    add("--cache-hit-rate", metavar="F", type=fraction, default=0, help="of input tokens, as 0.9 or 90%%; default: 0")

    add = parser.add_argument_group("goals and price").add_argument
    add("--first-token-seconds", metavar="S", type=amount, help="at most")
    add("--tokens-per-second-per-user", metavar="N", type=amount, help="at least")
    add(
        "--price", metavar="DOLLARS", type=amount, default=ON_DEMAND_DOLLARS, help="per chip-hour; default: %(default)s"
    )

    add = parser.add_argument_group("the server").add_argument
    add("--chips", type=int, choices=(1, *SLICE_CHIPS), help="a host has 4; default: the fewest hosts that hold it")
    add(
        "--kv-cache-dtype",
        metavar="NAME",
        nargs="+",
        type=str.lower,
        choices=(*PAGE_DTYPES, "all"),
        default=USUAL_PAGES,
        help=f"the preferred one first, of %(choices)s; default: {' '.join(USUAL_PAGES)}",
    )
    add(
        "--precision",
        nargs="+",
        choices=get_args(Precision),
        default=[],
        help="default: the server's, as a rule balanced",
    )
    add("--quantization", choices=["fp8"], help="quantise a BF16 checkpoint while it loads")
    add("--drafts", type=int, choices=ACCEPTANCE_LENGTHS, default=0, help="in each step; default: 0")
    add("--acceptance-length", metavar="N", type=amount, help="tokens per step with drafts; default: InferenceX's")
    add(
        "--prefill-context-parallel-size",
        metavar="P",
        type=int,
        default=1,
        help="split a prompt over P data-parallel ranks; no TPU compiler has built these programs; default: 1",
    )
    add("--gpu-memory-utilization", metavar="F", type=fraction, default=VLLM_MEMORY_FRACTION, help="as in vllm serve")
    add("--language-model-only", action="store_true", help="leave out the vision tower")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def amount(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def fraction(text: str) -> float:
    value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not from 0 to 1, or a percentage such as 90%")
    return value
