"""Compile a function for Ironwood, and read from the compiler's schedule how fast it can be. No TPU is needed.

    python -m benchmarks.schedule attention              # profile every case in benchmarks/cases/attention.py
    python -m benchmarks.schedule attention attention_decode --xla    # one case, with XLA's regions too

From a script, `print(describe(compile_schedule(function, *arguments)))` shows the regions with no case at all. Either
must come before anything else in the process has compiled for a TPU, because libtpu reads its flags once.

A module in `benchmarks/cases/` exports `cases() -> list[Case]`:

    Case(
        name="attention_decode",
        work="64 x 8,192, FP8 pages",
        workload={"lengths": [1] * 64, "contexts": [8191] * 64},
        function=functools.partial(attend, target=Target()),
        arguments=(ShapeDtypeStruct(...), ShapeDtypeStruct(...), page_tables, np.int32(0), batch),
        donate=(1,),
        hbm_bytes=...,
        bf16_flops=...,
        floor_seconds=...,
    )

GIVE THE INTEGERS THAT STEER A KERNEL AS NUMPY ARRAYS, AND NOTHING NEEDS COUNTING BY HAND. The wrapper is evaluated on
them, and the compiled kernel's scalar instructions are executed, which gives every trip count, branch and DMA size.

Where the path depends on something else, such as a scalar taken from a vector register, the profile says NEEDS RUNS.
Then pass `runs={"paged_attention": {"L1": 64, "L1.1": 64 * 4, "L1.1/P2": 64, "P1": 0}}`: by the kernel's `name=`, how
often each region runs in all during one call. L1.2 is the second loop inside the first; L1.2/P3 is the third predicated
region in that loop. Every loop that is reached needs a count; a predicated region with none runs as often as the code
around it. The operation `TLP` is the program's own code around the others, and holds XLA's while loops.

Cycles are the TensorCore's. Work on the SparseCores, where XLA also puts large gathers and scatters, is listed, and
counts through `sparse_core_bytes` alone.
"""

import argparse
import importlib
import re
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from benchmarks.bundles import BRANCH_CYCLES, Listing, count_from_runs, read_listing
from benchmarks.machine import place, prepare_compiler
from benchmarks.operands import KernelCall, kernel_calls, take_operands
from benchmarks.scalar_unit import trace
from tests.compile.hlo_arrays import results_of
from vllm_ironwood.compilation.hlo import Operation as Instruction
from vllm_ironwood.compilation.hlo import parse, walk
from vllm_ironwood.specs.chip import TPU7X

CYCLES_PER_SECOND = 2.2e9  # Ironwood's bf16 peak over its matrix units' work per cycle

Runs = Mapping[str, Mapping[str, float]]

# By lowered text: cases that differ only in their values share a program.
_COMPILED: dict[str, tuple[str, dict[str, Listing]]] = {}


@dataclass(frozen=True, kw_only=True)
class Case:
    """One call on one device, with the XLA operations of its wrapper."""

    name: str
    work: str  # a few words for the table
    workload: Mapping[str, Any] = field(default_factory=dict)  # lengths, routing, types: what the peer must be given
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # pytrees: NumPy arrays where values steer the kernel, ShapeDtypeStructs elsewhere
    donate: tuple[int, ...] = ()  # the arguments that are updated in place
    runs: Runs = field(default_factory=dict)
    hbm_bytes: float = 0  # by arithmetic; the bound takes the DMAs' total, with the SparseCores', if that is more
    sparse_core_bytes: float = 0
    bf16_flops: float = 0  # useful matrix work; the counted schedule must hold at least this much
    fp8_flops: float = 0
    floor_seconds: float  # what no kernel could beat: the unavoidable bytes or matrix work at the chip's peak

    @property
    def can_run(self) -> bool:
        """Whether all its integers have values: made-up ones would take another path. Unsigned ones are packed data."""
        abstract = [leaf for leaf in jax.tree.leaves(self.arguments) if isinstance(leaf, jax.ShapeDtypeStruct)]
        return not any(np.issubdtype(leaf.dtype, np.signedinteger) for leaf in abstract)


@dataclass(frozen=True)
class Operation:
    name: str  # in the HLO
    kernel: str | None  # a Pallas call's `name=`
    listing: Listing
    counts: np.ndarray  # how often each bundle runs
    traced_bytes: float | None  # HBM traffic of its DMAs; None if some of a kernel's are unknown
    guessed: bool  # whether its path depends on unknown values and has no `runs`

    @property
    def cycles(self) -> float:
        return float(self.counts.sum())


@dataclass(frozen=True)
class Schedule:
    operations: list[Operation]
    hlo: str

    @property
    def cycles(self) -> float:
        return sum(operation.cycles for operation in self.operations)

    @property
    def sparse_core_calls(self) -> list[str]:
        """The operations that the TensorCore hands to the SparseCores."""
        return re.findall(r'^ *%(\S+) = .*-start\(.*async_execution_thread="sparsecore"', self.hlo, re.MULTILINE)

    @property
    def spills(self) -> float:
        """Vector registers stored for want of room."""
        kind = "VSTORE:SPILL"
        return self.busy_cycles[kind] * self.operations[0].listing.capacity[kind]

    @property
    def busy_cycles(self) -> dict[str, float]:
        """By kind of slot: the cycles that its work would take with every slot of that kind full."""
        capacity = self.operations[0].listing.capacity
        filled = np.sum([operation.counts @ operation.listing.slots for operation in self.operations], axis=0)
        return {kind: float(total) / size for (kind, size), total in zip(capacity.items(), filled, strict=True)}


@dataclass(frozen=True)
class Bound:
    """A lower bound on a case's time. DMA latency, link time and launch cost are not in it."""

    case: Case
    schedule: Schedule

    @property
    def issue_seconds(self) -> float:
        return self.schedule.cycles / CYCLES_PER_SECOND

    @property
    def hbm_bytes(self) -> float:
        traced = sum(operation.traced_bytes or 0 for operation in self.schedule.operations)
        return max(self.case.hbm_bytes, traced + self.case.sparse_core_bytes)

    @property
    def hbm_seconds(self) -> float:
        return self.hbm_bytes / TPU7X.hbm_bytes_per_second

    @property
    def seconds(self) -> float:
        return max(self.issue_seconds, self.hbm_seconds)


def measure(case: Case) -> Bound:
    """Compile and count a case, refusing counts that are missing or too low for its work."""
    bound = Bound(case, compile_schedule(case.function, *case.arguments, donate=case.donate, runs=case.runs))
    check(bound)
    return bound


def check(bound: Bound) -> None:
    case = bound.case
    schedule = bound.schedule
    if guessed := [operation.kernel or operation.name for operation in schedule.operations if operation.guessed]:
        raise ValueError(f"{case.name}: the path through {', '.join(guessed)} depends on the data; add it to runs.")
    kernels = [operation for operation in schedule.operations if operation.kernel]
    if not case.hbm_bytes and any(kernel.traced_bytes is None for kernel in kernels):
        raise ValueError(f"{case.name}: the sizes of a kernel's DMAs depend on the data; give hbm_bytes.")
    needed = case.bf16_flops / TPU7X.bf16_flops_per_second + case.fp8_flops / TPU7X.fp8_flops_per_second
    counted = schedule.busy_cycles["MATMUL"] / CYCLES_PER_SECOND
    if counted < 0.99 * needed:  # the published peaks are rounded
        raise ValueError(f"{case.name}: runs cover only {counted / needed:.0%} of the matrix work; raise them.")


def compile_schedule(
    function: Callable[..., Any], *arguments: Any, donate: tuple[int, ...] = (), runs: Runs | None = None
) -> Schedule:
    """Compile for one device, or for those that the arguments are sharded over, and count every bundle."""
    shapes = place(arguments)
    mesh = jax.tree.leaves(shapes)[0].sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # from which Pallas learns the chip
        # A new function object, because a program that JAX has cached would leave no dump.
        traced = jax.jit(lambda *values: function(*values), donate_argnums=donate).trace(*shapes)
        lowered = traced.lower()
    if (text := lowered.as_text()) not in _COMPILED:
        _COMPILED[text] = _compile(lowered)
    hlo, listings = _COMPILED[text]
    calls = kernel_calls(traced.jaxpr, jax.tree.leaves(arguments))
    instructions = {instruction.name: instruction for instruction, _ in walk(parse(hlo))}
    return Schedule(_count_operations(listings, instructions, calls, runs or {}), hlo)


def _compile(lowered: jax.stages.Lowered) -> tuple[str, dict[str, Listing]]:
    folder = prepare_compiler()
    shutil.rmtree(folder)
    folder.mkdir()
    # An argument that waited in VMEM before the program started would go uncounted.
    hlo = lowered.compile({"xla_max_cross_program_prefetches": 0}).as_text() or ""
    files = {path.name.split("-", 1)[1].rsplit("-", 5)[0]: path for path in folder.glob("*[0-9]-packed-bundles-*")}
    if "TLP" not in files:
        raise RuntimeError("libtpu wrote no schedule; read schedules in a process that has not loaded it before.")
    return hlo, {name: read_listing(path) for name, path in files.items()}


def _count_operations(
    listings: Mapping[str, Listing], hlo: Mapping[str, Instruction], calls: list[KernelCall], runs: Runs
) -> list[Operation]:
    program = _count_program(listings["TLP"], runs)
    times = dict[str, float]()
    for bundle, count in zip(program.listing.bundles, program.counts, strict=True):
        for name in re.findall(r"inlined_call (\S+)", " ".join(bundle)):
            times[name] = times.get(name, 0) + count

    if missed := [name for name in listings.keys() & hlo.keys() if hlo[name].kernel and name not in times]:
        raise RuntimeError(f"The program's schedule shows no call of {', '.join(missed)}; update this reader.")

    twins = {_code(hlo[name]): listing for name, listing in listings.items() if name in hlo}
    operations = [program]
    for name, count in times.items():
        instruction = hlo[name]
        if listing := listings.get(name) or twins.get(_code(instruction)):
            operations.append(_count(instruction, listing, take_operands(instruction, calls), runs, count))
        elif instruction.kernel or instruction.opcode != "custom-call":  # XLA's own only set memory aside
            raise RuntimeError(f"libtpu wrote no schedule for {name}.")
    if unused := runs.keys() - {key for operation in operations for key in (operation.name, operation.kernel)}:
        raise ValueError(f"The program has no operation {', '.join(sorted(unused))}; update the case's runs.")
    return operations


def _code(instruction: Instruction) -> tuple[object, ...]:
    """What two operations share if the compiler emits their code only once."""
    body = tuple((inner.opcode, results_of(inner)) for callee in instruction.callees for inner in callee)
    operands = tuple(results_of(operand) for operand in instruction.operands)
    return instruction.kernel, instruction.opcode, results_of(instruction), operands, body


def _count_program(listing: Listing, runs: Runs) -> Operation:
    """What the program does on a condition of the runtime's, and without calling an operation, is left out.

    That is seeding, polling queues, and copying an argument that was not donated after all.
    """
    regions = [region for _, region in listing.root.walk()]
    calling = [region for region in regions if "inlined_call " in str(listing.bundles[region.start : region.stop])]
    skip = {region.start - BRANCH_CYCLES for region in regions if not region.is_loop and region not in calling}
    path = trace(listing, {}, skip=skip)
    if "TLP" in runs:
        return Operation("TLP", None, listing, count_from_runs(listing, runs["TLP"]), path.hbm_bytes, guessed=False)
    guessed = any(region.is_loop and region.stop - BRANCH_CYCLES in path.guesses for region in calling)
    return Operation("TLP", None, listing, path.counts, path.hbm_bytes, guessed)


def _count(
    instruction: Instruction, listing: Listing, operands: Mapping[int, np.ndarray], runs: Runs, times: float
) -> Operation:
    name = instruction.name
    kernel = instruction.kernel
    path = trace(listing, operands)
    # In XLA's operations only the edges of dynamic slices depend on the data; those loops are counted once.
    guessed = bool(kernel and path.guesses)
    if guessed and (given := runs.get(name, runs.get(kernel or name))) is not None:
        return Operation(name, kernel, listing, times * count_from_runs(listing, given), None, guessed=False)
    moved = None if guessed or (kernel and path.missed_dmas) else times * path.hbm_bytes
    return Operation(name, kernel, listing, times * path.counts, moved, guessed)


def describe(schedule: Schedule, *, xla: bool = False) -> str:
    """A line per operation and, for kernels, one per region. A region's figures leave out those inside it."""
    kinds = schedule.operations[0].listing.capacity
    columns = "".join(f"{kind.rpartition(':')[2].lower():>8}" for kind in kinds)
    lines = [f"{'':34}{'cycles':>7}{'runs':>9}{'us':>8}{columns}  (% of slots); commonest instructions"]
    for operation in schedule.operations:
        note = f"{operation.traced_bytes / 1e6:.2f} MB of HBM" if operation.traced_bytes else ""
        note += "bytes unknown" if operation.traced_bytes is None else ""
        note += " NEEDS RUNS: its path depends on the data" if operation.guessed else ""
        lines.append(f"{operation.name:34.34}{'':16}{_figures(operation, range(len(operation.counts)))}  {note}")
        for depth, region in operation.listing.root.walk() if operation.kernel or xla or operation.guessed else ():
            own = region.own_bundles()
            runs = operation.counts[own[0] if own else region.start]
            head = f"{' ' * (depth + 1) + region.label:34}{len(own):7}{runs:9.6g}"
            lines.append(f"{head}{_figures(operation, own)}  {_commonest(operation.listing, own)}")
    return "\n".join(lines + [f"on SparseCore: {call}" for call in schedule.sparse_core_calls])


def _figures(operation: Operation, bundles: Sequence[int]) -> str:
    counts = operation.counts[bundles]
    listing = operation.listing
    weights = counts if counts.any() else np.ones_like(counts)
    use = weights @ listing.slots[bundles] / np.array(list(listing.capacity.values())) / (weights.sum() or 1)
    return f"{counts.sum() / CYCLES_PER_SECOND * 1e6:8.2f}" + "".join(f"{100 * fraction:8.0f}" for fraction in use)


def _commonest(listing: Listing, bundles: Sequence[int]) -> str:
    text = " ".join(instruction for index in bundles for instruction in listing.bundles[index])
    opcodes = Counter(re.findall(r"= (dma\.\w+|v[a-z]+)", text))
    shown = {name for name, _ in opcodes.most_common(5)} | {
        name for name in opcodes if name.startswith(("dma", "vmatm"))
    }
    return " ".join(f"{name}:{count}" for name, count in opcodes.most_common() if name in shown)


def main() -> None:
    parser = argparse.ArgumentParser(description="Profile cases from the compiler's schedule.")
    parser.add_argument("module", help="in benchmarks/cases")
    parser.add_argument("names", nargs="*", help="of cases; all by default")
    parser.add_argument("--xla", action="store_true", help="show the regions of XLA's operations too")
    parser.add_argument("--no-runs", action="store_true", help="ignore the cases' counts, to see regions that changed")
    options = parser.parse_args()
    prepare_compiler()
    cases = {case.name: case for case in importlib.import_module(f"benchmarks.cases.{options.module}").cases()}
    if unknown := [name for name in options.names if name not in cases]:
        parser.error(f"no case {', '.join(unknown)}; choose from {', '.join(cases)}")
    for case in (cases[name] for name in options.names or cases):
        runs = {} if options.no_runs else case.runs
        bound = Bound(case, compile_schedule(case.function, *case.arguments, donate=case.donate, runs=runs))
        print(f"\n{case.name}: {case.work}\n{describe(bound.schedule, xla=options.xla)}")
        if not case.can_run:
            print("NOTE: pass every integer argument as a NumPy array with real values. Without them this case cannot")
            print("be timed on a TPU; with them, trip counts and DMA bytes are traced, and `runs` is seldom needed.")
        if not options.no_runs:
            check(bound)
            print(
                f"bound {bound.seconds * 1e6:.1f} us: issue {bound.issue_seconds * 1e6:.1f}, "
                f"HBM {bound.hbm_seconds * 1e6:.1f} ({bound.hbm_bytes / 1e6:.1f} MB); "
                f"floor {case.floor_seconds * 1e6:.1f}"
            )


if __name__ == "__main__":
    main()
