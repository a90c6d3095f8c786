"""TurboQuant's error on vectors of 256, beside the paper's figures, and each format's size.

    python -m benchmarks.distortion

tests/kernels/distortion.py defines the measures and the vectors.
"""

from tabulate import tabulate

from tests.kernels.distortion import (
    PAPER,
    SIZE,
    best_distortion,
    distortion,
    inner_product_slope,
    round_trip,
    served_distortion,
)
from vllm_ironwood.specs.codecs import CODECS
from vllm_ironwood.specs.paged_layout import PagedLayout


def main() -> None:
    rows = [(bits, paper, best_distortion(bits), served_distortion(bits)) for bits, paper in PAPER.items()]
    headers = ("bits", "paper", "its codebook", "served", "ratio")
    print(tabulate([(*row, row[3] / row[2]) for row in rows], headers, floatfmt=".4g"), end="\n\n")
    size = {name: PagedLayout(1, 1, SIZE, 1, name).page_bytes for name in ("bfloat16", *CODECS)}
    formats = [
        (
            name,
            size[name],
            size["bfloat16"] / size[name],
            *map(distortion, round_trip(codec)),
            inner_product_slope(codec),
        )
        for name, codec in CODECS.items()
    ]
    print(tabulate(formats, ("format", "bytes", "against bfloat16", "keys", "values", "slope"), floatfmt=".4g"))


if __name__ == "__main__":
    main()
