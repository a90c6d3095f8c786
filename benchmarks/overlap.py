"""Shows, from the compiled 397B prefill program, what the TensorCore does while each all-gather is on the links.

    VLLM_PLUGINS=ironwood python -m benchmarks.overlap [TOKENS PER RANK ...]

A compiled program lists its operations in the order that they run, and a collective as a start and an end. The
precision is `fast`.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from tabulate import tabulate

from benchmarks import traffic
from benchmarks.flagship import FAST, serve_flagship
from benchmarks.machine import ironwood_mesh
from vllm_ironwood.compilation.hlo import Operation, parse, walk
from vllm_ironwood.costs.collectives import least_link_bytes
from vllm_ironwood.plugin.config.deployment import deploy, size_pools
from vllm_ironwood.runner.programs import Signatures, define_programs, forward_name
from vllm_ironwood.specs.chip import TPU7X

DEVICES = 8
TOKENS = (1024, 2048)


@dataclass(frozen=True)
class Overlap:
    gather: Operation
    meanwhile: list[Operation]

    @property
    def flops(self) -> float:
        return sum(map(traffic.flops, self.meanwhile))

    @property
    def kernels(self) -> list[str]:
        return [operation.kernel for operation in self.meanwhile if operation.kernel]


def overlaps(program: list[Operation]) -> Iterator[Overlap]:
    """One for each all-gather that runs beside the TensorCore. Its last stage before the end hands over the data."""
    for body in [program, *(callee for loop, _ in walk(program) if loop.opcode == "while" for callee in loop.callees)]:
        for last, end in enumerate(body):
            if end.opcode.endswith("-done") and end.name.startswith("all-gather"):
                yield Overlap(end, body[body.index(end.operands[0]) + 1 : last])


def main() -> None:
    rows = []
    for tokens in map(int, sys.argv[1:] or TOKENS):
        config = serve_flagship(f"-dp 8 --kv-cache-dtype fp8 {FAST} --max-num-batched-tokens {tokens}".split())
        deployment, mesh = deploy(config, list(ironwood_mesh(DEVICES).devices.flat))
        memory = size_pools(config, deployment, on_tpu=True)
        shapes = Signatures.of(deployment, mesh, pages=memory.pages, state_slots=memory.state_slots)
        text = define_programs(deployment, mesh, shapes)[forward_name(tokens)]().compile().as_text()
        for overlap in overlaps(parse(text or "")):
            link_bytes = least_link_bytes(DEVICES, overlap.gather.results[0].nbytes // DEVICES)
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
