import numpy as np
import pytest

from tests.engines import (
    HOST_BYTES,
    Engine,
    compilations,
    tokens,
    transfer_config,
)
from tests.oracle import write_checkpoint
from tests.small import TINY
from tests.updates.trainers import (
    trained,
)
from vllm_ironwood.specs.chip import GIB


@pytest.fixture(scope="package")
def old(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("old"), with_draft=True, **TINY)


@pytest.fixture(scope="package")
def new(old, tmp_path_factory):
    """Its folder is what transformers saves, with no draft head."""
    new = trained(old, seed=1)
    folder = tmp_path_factory.mktemp("new")
    new.model.save_pretrained(folder)
    return type(new)(folder, new.config, new.model, new.head)


@pytest.fixture(scope="package")
def shared_engine(old):
    """Two ranks of two devices, which draft, offload, and play a prefill and a decode server for each other."""
    return Engine(
        old.folder,
        load_format="dummy",
        enable_sleep_mode=True,
        weight_transfer_config={"backend": "inproc"},
        drafts=2,
        data_parallel_size=2,
        tensor_parallel_size=2,
        max_num_batched_tokens=32,
        max_num_seqs=2,
        block_size=128,
        num_gpu_blocks_override=7,
        kv_offloading_size=HOST_BYTES / GIB,
        kv_transfer_config=transfer_config(),
    )


@pytest.fixture
def engine(shared_engine):
    with compilations() as compiles:
        shared_engine.llm.collective_rpc(
            "reload_weights", kwargs={"weights_path": shared_engine.llm.model_config.model}
        )
        yield shared_engine
        shared_engine.drain()
    assert not compiles
    shared_engine.finished.clear()
    shared_engine.assert_nothing_is_held()


@pytest.fixture
def prompt():
    return tokens(np.random.default_rng(0), 140)
