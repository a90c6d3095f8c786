"""The 397B's programs on one host: all that the README's command runs, and the step of some other deployments."""

import functools
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.compile.hashes import program_hash
from tests.deployments import WITH_TOWER, config_folder
from tests.flagship import FAST, NVFP4_CONFIG
from tests.slices import describe_slice
from vllm_ironwood.parallel.mesh import mesh_for
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.deployment import choose_deployment, size_pools
from vllm_ironwood.runner.programs import Signatures, compiler_options, define_programs
from vllm_ironwood.specs.chip import ONE_HOST

DP_8 = "--data-parallel-size 8 --enable-expert-parallel"
MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""
FP8_PAGES = f"{DP_8} --kv-cache-dtype fp8 --language-model-only"
ROLLOUTS = "--enable-lora --max-loras 8 --logprobs-mode processed_logprobs --enable-return-routed-experts"
# For 64 requests of 9,216 tokens on each rank, as in flagship_decode.py.
POOLS = {"pages": 1 + 64 * 36, "state_slots": 97}
# A config, the flags of `vllm serve`, and the pools if they are not the ones that it would choose.
SETUPS = {
    "default": (WITH_TOWER, DP_8, None),
    "fp8_pages": (WITH_TOWER, FP8_PAGES, POOLS),
    "fast": (WITH_TOWER, f"{DP_8} {FAST}", None),
    "fast_fp8_pages": (WITH_TOWER, f"{FP8_PAGES} {FAST}", POOLS),
    "tp8": (WITH_TOWER, "--tensor-parallel-size 8", None),
    "drafts": (WITH_TOWER, f"{DP_8} {MTP}", None),
    "split": (WITH_TOWER, f"{DP_8} {MTP} --kv-cache-dtype fp8 --prefill-context-parallel-size 8", None),
    "everything": (WITH_TOWER, f"{DP_8} {MTP} {ROLLOUTS} --prefill-context-parallel-size 8", None),
    "everything_tp8": (WITH_TOWER, f"--tensor-parallel-size 8 {MTP} {ROLLOUTS}", None),
    "nvfp4": (WITH_TOWER | {"quantization_config": NVFP4_CONFIG}, DP_8, None),
}


@functools.cache
def planned(setup):
    """Return the deployment and the sizes of its pools."""
    config, flags, pools = SETUPS[setup]
    with tempfile.TemporaryDirectory() as folder:
        served = serve_config(config_folder(Path(folder), config), shlex.split(flags))
        deployment, _ = choose_deployment(served, describe_slice())
        memory = size_pools(served, deployment, on_tpu=True)
    return deployment, pools or {"pages": memory.pages, "state_slots": memory.state_slots}


def programs_of(setup, mesh):
    deployment, pools = planned(setup)
    return define_programs(deployment, mesh, Signatures.of(deployment, mesh, **pools), with_budgets=True)


@dataclass(frozen=True)
class ProgramCase:
    setup: str
    program: str
    topology: str = ONE_HOST

    def mesh(self, devices):
        deployment, _ = planned(self.setup)
        return mesh_for(deployment, devices)

    def hash(self):
        deployment, _ = planned(self.setup)
        mesh = self.mesh(describe_slice(self.topology)).abstract_mesh
        return program_hash(self.lower(mesh), compiler_options(deployment, mesh))

    def lower(self, mesh):
        return programs_of(self.setup, mesh)[self.program]()


FORWARDS = tuple(f"forward_{bucket}" for bucket in (16, 64, 256, 1024))
ENCODES = tuple(f"encode_{bucket}" for bucket in (1024, 4096, 16384, 65536))
SAMPLES = "sample", "sample_with_budgets", "set_budget"
PROGRAMS = {
    "default": (*FORWARDS, *ENCODES, *SAMPLES, "logprobs", "token_logprobs", "set_rules", "set_masks", "set_pages"),
    "fp8_pages": ("forward_64", "forward_1024"),
    "fast": FORWARDS,
    "fast_fp8_pages": ("forward_64",),
    "tp8": ("forward_16",),
    "drafts": ("draft",),
    "split": ("forward_split_256", "forward_split_512", "forward_split_1024", "draft_keys_split_1024"),
    "nvfp4": ("forward_64",),
    "everything": ("forward_split_1024", "sample_with_budgets", "set_adapter"),
    "everything_tp8": ("forward_16",),
}
PROGRAM_CASES = {f"{setup}/{name}": ProgramCase(setup, name) for setup in PROGRAMS for name in PROGRAMS[setup]}
