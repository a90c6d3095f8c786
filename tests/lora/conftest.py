from pathlib import Path

import numpy as np
import pytest

from tests.lora.adapters import Tuned, write_adapter
from tests.oracle import write_checkpoint
from tests.small import TINY


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("base"), **TINY, fp8=True, with_draft=True)


@pytest.fixture(scope="package")
def base(checkpoint):
    return Tuned(checkpoint)


@pytest.fixture(scope="package")
def adapters(checkpoint, tmp_path_factory):
    """One on everything, one with rsLoRA and patterns, and one on a few modules of one layer."""
    patterns = {
        "rank_pattern": {"in_proj_a": 2, r"^model\.layers\.1\..*[qv]_proj": 5},
        "alpha_pattern": {"layers.0.mlp.shared_expert.up_proj": 3, "up_proj": 40},
    }
    settings = {
        "plain": {},
        "patterned": {"r": 4, "use_rslora": True, **patterns},
        "partial": {"r": 3, "target_modules": ["in_proj_b", "in_proj_qkv", "out_proj"], "layers_to_transform": [0]},
    }
    folder = Path(tmp_path_factory.mktemp("adapters"))
    return [write_adapter(checkpoint, folder / name, seed=seed, **settings[name]) for seed, name in enumerate(settings)]


@pytest.fixture
def rng():
    return np.random.default_rng(0)
