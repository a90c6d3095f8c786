"""What the compiler says of a program."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from jax.stages import Compiled

from vllm_ironwood.compilation.hlo import parse, walk
from vllm_ironwood.costs.memory import MemoryPlan, gib
from vllm_ironwood.specs import Chip


@dataclass(frozen=True)
class ProgramReport:
    """Bytes are per device. Counts are per run of the program, with loops counted out and every branch taken."""

    name: str
    compile_seconds: float
    hbm_bytes: int  # the program's arguments, its code and its scratch
    code_bytes: int
    scratch_bytes: int  # temporaries, and results that take no argument's place
    in_place_bytes: int  # results that do
    pallas_calls: int
    collectives: int  # XLA's own; the Pallas ones are among `pallas_calls`
    pallas_calls_by_name: dict[str, int]
    collectives_by_kind: dict[str, int]


def report_on(name: str, compiled: Compiled, *, compile_seconds: float) -> ProgramReport:
    kernels = Counter[str]()
    collectives = Counter[str]()
    for operation, runs in walk(parse(compiled.as_text() or "")):
        if operation.kernel:
            kernels[operation.kernel] += runs
        if operation.collective:
            collectives[operation.collective] += runs
    memory: Any = compiled.memory_analysis()
    return ProgramReport(
        name=name,
        compile_seconds=round(compile_seconds, 1),
        hbm_bytes=memory.argument_size_in_bytes + memory.generated_code_size_in_bytes + _scratch_bytes(memory),
        code_bytes=memory.generated_code_size_in_bytes,
        scratch_bytes=_scratch_bytes(memory),
        in_place_bytes=memory.alias_size_in_bytes,
        pallas_calls=kernels.total(),
        collectives=collectives.total(),
        pallas_calls_by_name=dict(kernels),
        collectives_by_kind=dict(collectives),
    )


def check_room(programs: Iterable[Compiled], plan: MemoryPlan, chip: Chip) -> None:
    """The reserve is an estimate; here the compiler has the last word. All code stays loaded, and one program runs."""
    memories: list[Any] = [program.memory_analysis() for program in programs]
    code_bytes = sum(memory.generated_code_size_in_bytes for memory in memories)
    scratch_bytes = max(map(_scratch_bytes, memories))
    room_bytes = chip.hbm_bytes - plan.total_bytes + plan.reserve_bytes
    if code_bytes + scratch_bytes > room_bytes:
        raise ValueError(
            f"The deployment does not fit: {gib(code_bytes)} of code + {gib(scratch_bytes)} of scratch is more than "
            f"the {gib(room_bytes)} that weights and caches leave. Lower --gpu-memory-utilization."
        )


def _scratch_bytes(memory: Any) -> int:
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
