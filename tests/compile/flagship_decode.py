"""The 397B's decode step at full depth, through the real compiler, once in a process."""

import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

from tests.deployments import deployment_of
from tests.flagship import FAST, flagship_config
from tests.kernels.instruments import ironwood_devices
from vllm_ironwood.costs.memory import plan_memory
from vllm_ironwood.runner.programs import Signatures, define_programs

PAGES = 1 + 64 * 36  # on each rank, 64 requests of 9,216 tokens
SLOTS = 97  # the default number of state slots


@functools.cache
def compiled_decode():
    with tempfile.TemporaryDirectory() as folder:
        deployment, mesh = deployment_of(
            Path(folder), flagship_config(), f"--kv-cache-dtype fp8 {FAST}", devices=ironwood_devices()
        )
    shapes = Signatures.of(deployment, mesh, pages=PAGES, state_slots=SLOTS)
    programs = define_programs(deployment, mesh, shapes)
    compiled = programs["forward_64"]().compile()
    plan = plan_memory(deployment, pages=PAGES, state_slots=SLOTS)
    return SimpleNamespace(
        deployment=deployment,
        programs=programs,
        compiled=compiled,
        shapes=shapes,
        plan=plan,
        text=compiled.as_text(),
        memory=compiled.memory_analysis(),
    )
