"""`ironwood compile`: compiles a deployment for a described topology and prints what the compiler says of it."""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from jax.sharding import Mesh
from tabulate import tabulate
from tqdm import tqdm

from vllm_ironwood.checkpoint.load import loading_programs
from vllm_ironwood.compilation.compiler import Compilation
from vllm_ironwood.compilation.program_cache import ProgramCache
from vllm_ironwood.compilation.report import ProgramReport, check_room, report_on
from vllm_ironwood.compilation.topology import compile_only_devices
from vllm_ironwood.costs.memory import MemoryPlan, gib, requests_that_fit
from vllm_ironwood.doctor.start_up import check_programs
from vllm_ironwood.parallel.mesh import mesh_for
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.deployment import choose_deployment, size_pools
from vllm_ironwood.plugin.config.settings import Settings, cache_folder
from vllm_ironwood.plugin.config.summary import summarise
from vllm_ironwood.runner.programs import Signatures, define_programs, define_state
from vllm_ironwood.specs import Deployment


def compile_deployment(
    model: str, serve_flags: Sequence[str], *, topology: str, only: str | None, out: Path | None, as_json: bool
) -> None:
    devices = compile_only_devices(topology)
    config = serve_config(model, serve_flags)
    deployment, reason = choose_deployment(config, devices)
    mesh = mesh_for(deployment, devices)
    memory = size_pools(config, deployment, on_tpu=True)
    sizes = Settings.of(config).sizes
    holds = sizes.holds_prefills(deployment.ranks)
    summary = summarise(
        deployment, memory, hardware=devices[0].device_kind, reason=reason, holds=holds, hints=sizes.hints
    )
    print(summary, file=sys.stderr if as_json else sys.stdout, flush=True)

    shapes = Signatures.of(deployment, mesh, pages=memory.pages, state_slots=memory.state_slots)
    programs = steps = define_programs(deployment, mesh, shapes, with_budgets=True)
    if only:
        if only not in steps:
            raise ValueError(f"This deployment has no program {only!r}; choose from {', '.join(steps)}.")
        programs = steps = {only: steps[only]}
    elif out:
        programs = steps | check_programs(deployment, mesh) | loading_programs(deployment, mesh) | define_state(shapes)
    cache = _writable_cache(out, deployment, mesh, memory) if out else None
    start = time.monotonic()
    with Compilation(None, programs) as compilation:  # what `out` holds is replaced, never loaded
        for name, lower in tqdm(programs.items(), "Compiling", unit="program"):
            program = compilation.get(name, lower)
            if cache:
                cache.store(name, program)
        compiled = compilation.wait()
    seconds = time.monotonic() - start
    check_room([compiled[name] for name in steps], memory, deployment.chip)
    reports = [report_on(name, compiled[name], compile_seconds=compilation.seconds[name]) for name in steps]

    length = config.model_config.max_model_len
    requests = requests_that_fit(deployment, memory, tokens=length)
    if as_json:
        report = {
            "topology": topology,
            "layout": {"data_parallel_size": deployment.ranks, "tensor_parallel_size": deployment.layout.tp},
            "layout_reason": reason,
            "memory": memory.as_json(),
            "max_model_len": length,
            "requests_that_fit": requests,
            "compile_seconds": round(seconds, 1),
            "programs": [asdict(report) for report in reports],
        }
        print(json.dumps(report, indent=1))
    else:
        print(f"\n{_table(reports)}\n\n{requests:,} requests of {length:,} tokens fit at once.")
        stored = f", and stored them in {cache.folder}" if cache else ""
        print(f"Compiled {len(programs)} programs in {seconds:.0f} s{stored}.")


def _writable_cache(out: Path, deployment: Deployment, mesh: Mesh, memory: MemoryPlan) -> ProgramCache:
    """A bad folder is to show before minutes of compiling."""
    cache = ProgramCache(cache_folder(str(out)), deployment, mesh, memory)
    cache.folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=cache.folder).close()
    return cache


def _table(reports: list[ProgramReport]) -> str:
    def counts(by_name: dict[str, int]) -> str:
        return "\n".join(f"{count} {name}" for name, count in by_name.items()) or "none"

    rows = [
        (
            report.name,
            f"{report.compile_seconds:.1f} s",
            gib(report.hbm_bytes),
            gib(report.scratch_bytes),
            counts(report.pallas_calls_by_name),
            counts(report.collectives_by_kind),
        )
        for report in reports
    ]
    return tabulate(rows, ("program", "compile", "HBM per device", "of it scratch", "Pallas calls", "XLA collectives"))
