"""What the image installs, worked out from the installed packages' own requirements."""

import re
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
LEFT_OUT = set(re.findall(r"^[a-z]\S+", (ROOT / "deploy/image/gpu-only.txt").read_text(), re.M))
CPU_BUILDS = {"torch", "torchvision"}  # installed apart; the default builds, which are here, require CUDA


def required(name, extras, seen):
    """Add all that `name` requires to `seen`, without looking into what is left out."""
    for requirement in map(Requirement, requires(name) or ()):
        if requirement.marker and not any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            continue
        key = canonicalize_name(requirement.name), frozenset(requirement.extras)
        if key not in seen:
            seen.add(key)
            if key[0] not in LEFT_OUT | CPU_BUILDS:
                required(*key, seen)
    return {name for name, _ in seen}


def test_the_list_of_gpu_packages_is_whole_and_has_none_that_nothing_requires():
    names = required("vllm-ironwood", {"gcs"}, set())
    assert names >= LEFT_OUT
    assert [name for name in names - LEFT_OUT if re.search(r"^nv|cuda|cu1\d|cupy|nccl", name)] == []


def test_the_constraints_pin_everything_that_the_image_installs():
    pinned = set(re.findall(r"^(\S+)==", (ROOT / "constraints.txt").read_text(), re.M))
    assert required("vllm-ironwood", {"gcs"}, set()) - LEFT_OUT - pinned == set()
