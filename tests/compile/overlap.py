"""What the TensorCore does while each all-gather of a compiled program is on the links.

A compiled program lists its operations in the order that they run, and a collective as a start and an end.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tests.compile import traffic
from vllm_ironwood.compilation.hlo import Operation, walk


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
