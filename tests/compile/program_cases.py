"""The FP8 397B's programs under DP 8 on one host."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.flagship import flagship_config
from benchmarks.hashes import program_hash
from tests.deployments import WITH_TOWER, config_folder
from vllm_ironwood.parallel.mesh import mesh_for
from vllm_ironwood.plugin.command_line import serve_config
from vllm_ironwood.plugin.deployment import choose_deployment, size_pools
from vllm_ironwood.runner.programs import Signatures, define_programs
from vllm_ironwood.specs.slice import ONE_HOST, describe_slice


def planned(config, flags):
    with tempfile.TemporaryDirectory() as folder:
        served = serve_config(config_folder(Path(folder), config), flags.split())
        deployment, _ = choose_deployment(served, describe_slice())
        return deployment, size_pools(served, deployment, on_tpu=True)


@functools.cache
def default():
    """The README's command. Return the deployment and the sizes of its pools."""
    deployment, memory = planned(WITH_TOWER, "--data-parallel-size 8 --enable-expert-parallel")
    return deployment, {"pages": memory.pages, "slots": memory.slots}


@functools.cache
def fp8_pages():
    """Text alone, with pages for 64 requests of 9,216 tokens on each rank, as in test_flagship.py."""
    deployment, _ = planned(flagship_config(), "--data-parallel-size 8 --kv-cache-dtype fp8 --language-model-only")
    return deployment, {"pages": 1 + 64 * 36, "slots": 97}


def programs_of(setup, mesh):
    deployment, pools = setup()
    return define_programs(deployment, mesh, Signatures.of(deployment, mesh, **pools))


@dataclass(frozen=True)
class ProgramCase:
    setup: Callable  # `default` or `fp8_pages`
    program: str
    topology: str = ONE_HOST

    def mesh(self, devices):
        deployment, _ = self.setup()
        return mesh_for(deployment, devices)

    def hash(self):
        return program_hash(self.lower(self.mesh(describe_slice(self.topology)).abstract_mesh))

    def lower(self, mesh):
        return programs_of(self.setup, mesh)[self.program]()


DEFAULT_PROGRAMS = (
    *(f"forward_{bucket}" for bucket in (16, 64, 256, 1024)),
    *(f"encode_{bucket}" for bucket in (1024, 4096, 16384, 65536)),
    *("sample", "logprobs", "set_rules", "set_masks", "set_pages"),
)
PROGRAM_CASES = {
    **{f"default/{program}": ProgramCase(default, program) for program in DEFAULT_PROGRAMS},
    "fp8_pages/forward_64": ProgramCase(fp8_pages, "forward_64"),
}
