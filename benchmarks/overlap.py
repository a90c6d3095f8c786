"""Shows, from the compiled 397B prefill program, what the TensorCore does while each all-gather is on the links.

    VLLM_PLUGINS=ironwood python -m benchmarks.overlap [TOKENS PER RANK ...]

The precision is `fast`.
"""

import sys

from tabulate import tabulate

from benchmarks.machine import ironwood_mesh
from tests.compile.hlo_arrays import results_of
from tests.compile.overlap import overlaps
from tests.deployments import deploy
from tests.flagship import FAST, serve_flagship
from vllm_ironwood.compilation.hlo import parse
from vllm_ironwood.costs.collectives import least_link_bytes
from vllm_ironwood.plugin.config.deployment import size_pools
from vllm_ironwood.runner.programs import Signatures, define_programs
from vllm_ironwood.specs.chip import TPU7X

DEVICES = 8
TOKENS = (1024, 2048)


def main() -> None:
    rows = []
    for tokens in map(int, sys.argv[1:] or TOKENS):
        config = serve_flagship(f"-dp 8 --kv-cache-dtype fp8 {FAST} --max-num-batched-tokens {tokens}".split())
        deployment, mesh = deploy(config, list(ironwood_mesh(DEVICES).devices.flat))
        memory = size_pools(config, deployment, on_tpu=True)
        shapes = Signatures.of(deployment, mesh, pages=memory.pages, state_slots=memory.state_slots)
        text = define_programs(deployment, mesh, shapes)[f"forward_{tokens}"]().compile().as_text()
        for overlap in overlaps(parse(text or "")):
            link_bytes = least_link_bytes(DEVICES, results_of(overlap.gather)[0].nbytes // DEVICES)
            link_us = link_bytes / TPU7X.link_bytes_per_second * 1e6
            hidden_us = overlap.flops / TPU7X.fp8_flops_per_second * 1e6
            rows.append(
                (
                    tokens,
                    overlap.gather.name.partition(".cloned")[0],
                    link_us,
                    hidden_us,
                    ", ".join(overlap.kernels),
                )
            )
    headers = (
        "tokens per rank",
        "all-gather",
        "link floor, us",
        "floor of the matmuls meanwhile, us",
        "kernels meanwhile",
    )
    print(tabulate(rows, headers, floatfmt=".1f"))


if __name__ == "__main__":
    main()
