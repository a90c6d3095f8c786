"""Reads a compiled program's text: which operations run, on what, and how often."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "ragged-all-to-all", "reduce-scatter")

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(?:, (.*))?$", re.MULTILINE)
_CALLEES = re.compile(r"(?:body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%[^\s,]+)")
_NAME = re.compile(r"%([^\s,}]+)")


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    opcode: str
    result_type: str  # such as bf16[8,128]{1,0:T(8,128)}, or a tuple of those
    operands: tuple["Operation", ...]
    argument: str  # what is in the parentheses, such as a constant's value or a parameter's number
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
    for computation, body in _COMPUTATION.findall(text):  # each comes before its callers, and the program last
        known: dict[str, Operation] = {}
        for name, result_type, opcode, argument, attributes in _INSTRUCTION.findall(body):
            known[name] = Operation(
                name=name,
                opcode=opcode,
                result_type=result_type,
                operands=tuple(known[operand] for operand in _NAME.findall(argument)),
                argument=argument,
                attributes=attributes,
                callees=tuple(computations[callee] for callee in _NAME.findall(" ".join(_CALLEES.findall(attributes)))),
            )
        program = computations[computation] = list(known.values())
    return program


def walk(operations: list[Operation]) -> Iterator[tuple[Operation, int]]:
    """Every operation and how often it runs, but for those inside a fusion, which leave no array in memory."""
    for operation in operations:
        yield operation, 1
        if operation.opcode != "fusion" and not operation.opcode.endswith(("-update", "-done")):
            for callee in operation.callees:
                yield from ((inner, runs * operation.trips) for inner, runs in walk(callee))
