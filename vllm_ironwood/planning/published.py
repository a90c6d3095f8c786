"""What others measured with Qwen3.5-397B-A17B-FP8 on one Ironwood host. None of it is a figure for this plugin."""

from typing import NamedTuple

from vllm_ironwood.specs import Layout, Precision


class Point(NamedTuple):
    input_tokens: int  # at most, as is the output
    output_tokens: int
    concurrency: int


CHIPS = 4
PEER_PRECISION: Precision = "fast"  # FP8 activations, and one scale for each column of every FP8 matrix
SHORTEST_FRACTION = 0.8  # InferenceX draws each length evenly between this fraction of it and all of it

# Total tokens/s per chip, from vllm-torchtpu's CI in these layouts.
PEER_LAYOUTS = (Layout(8), Layout(4, 2), Layout(1, 8))
PEER = {
    Point(8192, 1024, 64): (1857, 2337, 3865),
    Point(8192, 1024, 256): (5589, 5388, 5451),
    Point(8192, 1024, 512): (7338, 6869, 5019),
    Point(1024, 8192, 64): (680, 743, 854),
    Point(1024, 8192, 256): (1536, 1577, 1624),
    Point(1024, 8192, 512): (2281, 2291, 1686),
}

ACCEPTANCE_LENGTHS = {0: 1.0, 1: 1.93, 2: 2.73, 3: 3.39}  # InferenceX's, by the number of drafts
