"""Execute an operation's scalar instructions, to learn how often each bundle runs and what its DMAs move.

Vector instructions are left out, so a value that comes from one is unknown, as is memory that nobody has given us.
"""

import operator
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from benchmarks.bundles import BRANCH_CYCLES, Listing

GRANULE_WORDS = 8  # DMAs count in granules of 32 bytes; SMEM is addressed by 32-bit word
# Each buffer gets made-up addresses of its own. VMEM's are in units of 16 granules, and HBM's in granules.
NEAR_SHIFT = 18
FAR_SHIFT = 22
MOST_CYCLES = 50_000_000

_INSTRUCTION = re.compile(r"%(?:\w+_([sp]\d+)|\w+) = ([sp]\S+|dma\.\w+_to_\S+|inlined_call_operand\S+)(.*)")
_GUARD = re.compile(r"\((!?%\w+)[^)]*\)")
_OPERAND = re.compile(r"%\w+|#\w+|\$0x\w+|-?\b\d+\b")
_ARITHMETIC: dict[str, Callable[..., int]] = {
    "smov": lambda *parts: sum(parts),
    "sadd": operator.add,
    "scalar_lea": lambda *parts: sum(parts),
    "ssub": operator.sub,
    "smul": operator.mul,
    "smulhi": lambda a, b: a * b >> 32,
    "sand": operator.and_,
    "sor": operator.or_,
    "sxor": operator.xor,
    "sshll": lambda a, b: a << min(b, 32),
    "sshllo": lambda a, b: (a + 1 << min(b, 32)) - 1,
    "sshrl": operator.rshift,
    "sshra": operator.rshift,
    "sclz": lambda a: 32 - a.bit_length(),
    "smin": min,
    "smax": max,
    "pmov": lambda a: a,
    "pneg": operator.not_,
    **{f"scmp.{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}

Value = int | None  # None is unknown


@dataclass(frozen=True)
class Trace:
    counts: np.ndarray  # per bundle
    hbm_bytes: int
    missed_dmas: int  # to or from HBM, whose size or condition was unknown
    guesses: set[int]  # the bundles whose branch depends on something unknown


@dataclass(frozen=True)
class _Instruction:
    result: str | None
    opcode: str  # without its type
    signed: bool
    guard: str | None
    operands: list[str]


def trace(listing: Listing, operands: Mapping[int, np.ndarray], *, skip: Collection[int] = ()) -> Trace:
    """`operands` holds the words of the known inputs. An unknown branch is taken only from a bundle in `skip`."""
    program = [[parsed for text in bundle if (parsed := _parse(text))] for bundle in listing.bundles]
    unit = _ScalarUnit(operands)
    counts = [0] * len(program)
    guesses = set()
    jumps: dict[int, int] = {}
    index = 0
    for cycle in range(MOST_CYCLES):
        index = jumps.pop(cycle, index)
        if index == len(program):
            return Trace(np.array(counts, dtype=float), unit.hbm_bytes, unit.missed_dmas, guesses)
        counts[index] += 1
        written = {}
        for instruction in program[index]:
            enabled = 1 if instruction.guard is None else unit.read(instruction.guard)
            if instruction.opcode == "sbr.rel":
                if enabled is None:
                    guesses.add(index)
                if enabled or (enabled is None and index in skip):
                    jumps[cycle + BRANCH_CYCLES] = int(instruction.operands[0])
            elif enabled != 0:
                written[instruction.result] = unit.execute(instruction, certain=enabled is not None)
        unit.registers.update(written)
        index += 1
    raise RuntimeError(f"An operation was still running after {MOST_CYCLES} cycles; check the case's arguments.")


def _parse(text: str) -> _Instruction | None:
    match = _INSTRUCTION.match(text)
    if not match or match[2] in ("sphi", "shalt.err"):  # a phi is nothing once registers are allocated
        return None
    result, opcode, rest = match.groups()
    if opcode.startswith("inlined_call_operand"):
        return _Instruction(result, opcode, False, None, re.findall(r"index: (\d+)", rest))
    guard = _GUARD.search(rest)
    operands = _OPERAND.findall(re.sub(r"\[thread:.*?\]", "", _GUARD.sub("", rest)))
    operands = [operand.rpartition("_")[2] if operand[0] == "%" else operand for operand in operands]
    name = re.sub(r"\.[su]32.*|(?<=scalar_lea).*", "", opcode)
    condition = guard and "!" * guard[1].startswith("!") + guard[1].rpartition("_")[2]
    return _Instruction(result, name, ".s32" in opcode, condition, operands)


@dataclass
class _ScalarUnit:
    operands: Mapping[int, np.ndarray]
    registers: dict[str | None, Value] = field(default_factory=dict)  # constants and addresses are kept here too
    smem: dict[int, Value] = field(default_factory=dict)
    far: dict[int, dict[int, Value]] = field(default_factory=dict)  # the known words of HBM and VMEM, by buffer
    quotients: list[Value] = field(default_factory=list)
    buffers: int = 0
    hbm_bytes: int = 0
    missed_dmas: int = 0

    def read(self, operand: str) -> Value:
        if operand in self.registers:
            return self.registers[operand]
        if operand[0] == "!":
            return None if (value := self.read(operand[1:])) is None else 1 - value
        if operand[0] == "#":
            self.buffers += 1
            self.registers[operand] = self.buffers << NEAR_SHIFT
        elif operand[0] in "$-0123456789":
            self.registers[operand] = int(operand.lstrip("$"), 0) % 2**32
        return self.registers.get(operand)

    def execute(self, instruction: _Instruction, *, certain: bool) -> Value:
        """Return the result. An instruction that may or may not run leaves what it touches unknown."""
        opcode = instruction.opcode
        values = [self.read(operand) for operand in instruction.operands]
        known = [value for value in values if value is not None]
        if opcode == "sst":
            if None not in values[:-1]:
                self.smem[sum(known[: len(values) - 1]) % 2**32] = values[-1] if certain else None
        elif opcode.startswith("dma"):
            self._copy(opcode, values, certain=certain)
        elif opcode == "sdivrem":
            self.quotients += divmod(*known) if certain and len(known) == 2 and known[1] else (None, None)
        elif opcode == "spop.drf":
            return self.quotients.pop(0)
        elif not certain:
            return None
        elif opcode.startswith("inlined_call_operand"):
            return self._place_operand(known[0], opcode.partition(".")[2])
        elif opcode == "scalar_select":
            return None if values[0] is None else values[1 if values[0] else 2]
        elif opcode == "por":
            return 1 if 1 in values else None if None in values else 0
        elif opcode == "pnand":
            return 1 if 0 in values else None if None in values else 0
        elif opcode == "sld" and len(known) == len(values):
            return self.smem.get(sum(known) % 2**32)
        elif opcode.startswith("scmp") and len(values) != 2:  # of a buffer's address plus an offset
            return None
        elif opcode in _ARITHMETIC and values and len(known) == len(values):
            signed = [value - 2**32 * (value >> 31) for value in known] if instruction.signed else known
            return int(_ARITHMETIC[opcode](*signed)) % 2**32
        return None

    def _place_operand(self, index: int, space: str) -> Value:
        words = self.operands[index].tolist() if index in self.operands else []
        if space not in ("hbm", "vmem", "smem"):  # a single word, passed in the register itself
            return words[0] if words else None
        self.buffers += 1
        if space == "smem":
            self.smem.update(enumerate(words, self.buffers << NEAR_SHIFT))
        elif words:
            self.far[self.buffers] = dict(enumerate(words, GRANULE_WORDS * self.buffers << FAR_SHIFT))
        return self.buffers << (FAR_SHIFT if space == "hbm" else NEAR_SHIFT)

    def _copy(self, opcode: str, values: list[Value], *, certain: bool) -> None:
        source, granules, destination = values[:3]
        if granules is not None and certain:
            self.hbm_bytes += 4 * GRANULE_WORDS * granules * opcode.count("hbm")
        else:
            self.missed_dmas += "hbm" in opcode
        if opcode.endswith("_to_smem") and granules is not None and destination is not None:
            words = self.far.get(source >> FAR_SHIFT, {}) if source is not None and certain else {}
            start = GRANULE_WORDS * (source or 0)
            self.smem.update((destination + word, words.get(start + word)) for word in range(GRANULE_WORDS * granules))
