"""Fits the slow end of every projection to one of the peer's layouts, and tests it on the other two."""

import itertools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, linear_regression

from vllm_ironwood.costs.service import Load, Service
from vllm_ironwood.costs.work import Work, added_up, overlapped
from vllm_ironwood.planning.checkpoint import Checkpoint
from vllm_ironwood.planning.published import CHIPS, PEER, PEER_LAYOUTS, PEER_PRECISION, SHORTEST_FRACTION, Point
from vllm_ironwood.planning.setup import Setup
from vllm_ironwood.specs import FLAGSHIP_CONFIG, FP8_CONFIG, Layout, ModelSpec, read_model

FITTED_LAYOUT = Layout(4, 2)  # neither of those between which the lead changes
FLAGSHIP = Checkpoint("", read_model(FLAGSHIP_CONFIG | {"quantization_config": FP8_CONFIG}))
FLIP = (Layout(1, 8), Layout(8))


@dataclass(frozen=True)
class Efficiency:
    """Fractions of the peak rates, with no two kinds of work overlapping. All other delays are folded into them."""

    hbm: float
    matrix_and_links: float

    def pace(self, work: Work) -> float:
        """The fit is to another engine, so it knows nothing of our kernels' overheads. They may set a slower pace."""
        return max(_reading(work) / self.hbm + _rest(work) / self.matrix_and_links, added_up(work))


@dataclass(frozen=True)
class Comparison:
    """In total tokens/s per chip."""

    point: Point
    layout: Layout
    published: float
    projected: float
    bound: float

    @property
    def error(self) -> float:
        return self.projected / self.published - 1


@dataclass(frozen=True)
class Calibration:
    efficiency: Efficiency
    comparisons: list[Comparison]

    @property
    def held_out(self) -> list[Comparison]:
        return [one for one in self.comparisons if one.layout != FITTED_LAYOUT]

    @property
    def mean_error(self) -> float:
        return fmean(abs(one.error) for one in self.held_out)

    @property
    def worst_error(self) -> float:
        return max((one.error for one in self.held_out), key=abs)

    @property
    def worst_underestimate(self) -> float:
        """The largest factor by which a held-out run's throughput beat its projection."""
        return max(1, *(one.published / one.projected for one in self.held_out))

    def covers(self, model: ModelSpec) -> bool:
        """Whether the published runs were of weights of this size and format."""
        compared = operator.attrgetter("layers", "hidden", "experts", "quantization")
        return compared(model) == compared(FLAGSHIP.model)

    @property
    def tie_factor(self) -> float:
        """The most by which it misjudges one layout against another at the same load.

        An error that both have in common leaves their order alone, so this is not the error of one throughput.
        """
        pairs = itertools.permutations(self.comparisons, 2)
        return max((1 + one.error) / (1 + other.error) for one, other in pairs if one.point == other.point)

    @property
    def finds_flip(self) -> bool:
        """Whether, at both lengths, TP 8 is projected to lead with the fewest requests and DP 8 with the most."""
        rivals = sorted((one for one in self.comparisons if one.layout in FLIP), key=lambda one: one.projected)
        leaders = {one.point: one.layout for one in rivals}  # the later, faster one stays
        ends = min(point.concurrency for point in leaders), max(point.concurrency for point in leaders)
        return all(tuple(leaders[point._replace(concurrency=end)] for end in ends) == FLIP for point in leaders)


def calibrate(published: Mapping[Point, tuple[float, ...]] = PEER) -> Calibration:
    runs = [
        (point, layout, rate, _service(layout, point))
        for point, rates in published.items()
        for layout, rate in zip(PEER_LAYOUTS, rates, strict=True)
    ]
    # seconds = reading / hbm + rest / matrix_and_links, which is a straight line once it is divided by `reading`.
    rests = []
    totals = []
    for _, layout, rate, service in runs:
        if layout == FITTED_LAYOUT:
            reading = service.request_seconds(_reading)
            rests.append(service.request_seconds(_rest) / reading)
            totals.append(service.running * service.load.tokens / (rate * CHIPS) / reading)
    slope, intercept = linear_regression(rests, totals)
    efficiency = Efficiency(hbm=1 / intercept, matrix_and_links=1 / slope)
    paces = efficiency.pace, overlapped
    comparisons = [
        Comparison(point, layout, rate, *(service.tokens_per_second(pace) / CHIPS for pace in paces))
        for point, layout, rate, service in runs
    ]
    return Calibration(efficiency, comparisons)


def _reading(work: Work) -> float:
    return sum(work.hbm.values())


def _rest(work: Work) -> float:
    return work.matrix + work.links


def _service(layout: Layout, point: Point) -> Service:
    """The peer has no prefill hold, and we do not know its settings.

    This assumes InferenceX's lengths, and our own sizes with FP8 pages.
    """
    mean = (1 + SHORTEST_FRACTION) / 2
    load = Load(round(mean * point.input_tokens), round(mean * point.output_tokens), point.concurrency)
    setup = Setup(FLAGSHIP, layout, "fp8", PEER_PRECISION)
    max_num_seqs = setup.largest_max_num_seqs(tokens=load.tokens, limit=load.concurrency // layout.ranks)
    return Service.of(setup.deployment(max_num_seqs), load, running=max_num_seqs * layout.ranks, holds=False)
