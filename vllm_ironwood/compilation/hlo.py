"""Reads a compiled program's text: which operations run, on what, and how often."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "ragged-all-to-all", "reduce-scatter")

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(?:, (.*))?$", re.MULTILINE)
_ARRAY = re.compile(r"([a-z]+(\d*)\w*)\[([\d,]*)\](\{[^}]*\})?")
_CALLEES = re.compile(r"(?:body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%[^\s,]+)")
_NAME = re.compile(r"%([^\s,}]+)")


@dataclass(frozen=True)
class Array:
    dtype: str  # as XLA spells it: bf16
    bits: int
    shape: tuple[int, ...]
    layout: str  # such as {1,0:T(8,128)}

    @property
    def in_hbm(self) -> bool:
        """The compiler keeps some arrays in VMEM, SMEM or semaphores instead."""
        return "S(" not in self.layout

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.bits // 8


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    opcode: str
    results: tuple[Array, ...]
    operands: tuple["Operation", ...]
    argument: str  # what stands in the parentheses, such as a constant's value or a parameter's number
    attributes: str
    callees: tuple[list["Operation"], ...]  # a fusion's body, a loop's condition and body, or the branches

    @property
    def kernel(self) -> str | None:
        """A Pallas call's name."""
        return re.sub(r"\.\d+(\..*)?$", "", self.name) if '"tpu_custom_call"' in self.attributes else None

    @property
    def collective(self) -> str | None:
        kind = self.opcode.removesuffix("-start")
        return kind if kind in COLLECTIVES else None

    @property
    def trips(self) -> int:
        """Our counted loops run from zero to a constant. One whose length is known only as it runs counts once."""
        test = self.callees[0][-1] if self.opcode == "while" else None
        counted = test and "direction=LT" in test.attributes and test.operands[1].opcode == "constant"
        return int(test.operands[1].argument) if test and counted else 1


def parse(text: str) -> list[Operation]:
    """The program's own operations, in their order."""
    text = re.sub(r'\n(?="|\}\})', "", text)  # a kernel's metadata may run over several lines
    computations: dict[str, list[Operation]] = {}
    for _, computation, body in _COMPUTATION.findall(text):  # each comes before its callers, and the program last
        known: dict[str, Operation] = {}
        for name, results, opcode, argument, attributes in _INSTRUCTION.findall(body):
            known[name] = Operation(
                name=name,
                opcode=opcode,
                results=tuple(_array(*found) for found in _ARRAY.findall(results)),
                operands=tuple(known[operand] for operand in _NAME.findall(argument)),
                argument=argument,
                attributes=attributes,
                callees=tuple(computations[callee] for callee in _NAME.findall(" ".join(_CALLEES.findall(attributes)))),
            )
        program = computations[computation] = list(known.values())
    return program


def walk(operations: list[Operation], *, branches: slice = slice(None)) -> Iterator[tuple[Operation, int]]:
    """Every operation and how often it runs, but for those inside a fusion, which leave no array in memory.

    `branches` picks those to follow at each conditional. The first is the one that `lax.cond` takes on False.
    """
    for operation in operations:
        yield operation, 1
        if operation.opcode != "fusion" and not operation.opcode.endswith(("-update", "-done")):
            for callee in operation.callees[branches] if operation.opcode == "conditional" else operation.callees:
                yield from ((inner, runs * operation.trips) for inner, runs in walk(callee, branches=branches))


def _array(dtype: str, bits: str, shape: str, layout: str) -> Array:
    return Array(dtype, int(bits or 8), tuple(int(size) for size in shape.split(",") if size), layout)
