"""What a server with a connector refuses at start-up, and what two of them compare."""

import json
import shlex
import socket
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.deployments import config_folder, deploy
from tests.small import small_config
from vllm_ironwood.checkpoint.fingerprint import fingerprint
from vllm_ironwood.checkpoint.storage import Folder
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.transfer.handover.facts import difference, facts_of
from vllm_ironwood.plugin.transfer.handover.offers import listen
from vllm_ironwood.plugin.transfer.offload.host_memory import check_host_memory
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings


def transfer(extra=(), **changes):
    config = {"kv_connector": "IronwoodConnector", "kv_role": "kv_both", "kv_connector_extra_config": dict(extra)}
    return f"--kv-transfer-config '{json.dumps(config | changes)}'"


@pytest.fixture
def start(tmp_path):
    def start(flags):
        config = serve_config(config_folder(tmp_path, small_config()), shlex.split(flags))
        deployment, _ = deploy(config, jax.devices())
        check_host_memory(config, deployment)
        return deployment

    return start


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (transfer(kv_connector="NixlConnector"), "cannot use the connector NixlConnector; pass .*IronwoodConnector"),
        (transfer(kv_buffer_device="tpu"), "Remove 'kv_buffer_device'"),
        (transfer(kv_port=0), "use 1 to 65535"),
        (transfer({"backends": []}), "the keys are host, lease_seconds"),
        (transfer({"host": "0.0.0.0"}), "the one IP address"),
        (transfer({"timeout_seconds": "9"}), "a number above 0"),
        *((transfer({"peers": bad}), "list the prefill servers' networks") for bad in ([], "10.0.0.0/8", ["a"], [1])),
        (transfer({"peers": ["10.0.0.0/8"]}, kv_role="kv_producer"), "a kv_producer collects none"),
        (transfer() + " --no-enable-prefix-caching --mm-processor-cache-gb 0", "videos instead of hashing"),
        (transfer() + " --nnodes 2", "remove --kv-transfer-config or --nnodes"),
        ("--kv-offloading-size 1e-6", "raise --kv-offloading-size"),
        ("--kv-offloading-size 1e6", "lower --kv-offloading-size"),
    ],
)
def test_a_setting_that_cannot_be_honoured_stops_the_start_with_the_remedy(start, flags, message):
    with pytest.raises(ValueError, match=message):
        start(flags)


def test_a_port_that_is_taken_stops_the_start():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(ValueError, match='change "host" or "kv_port"'):
        listen(ConnectorSettings(port=other.getsockname()[1]))


def test_servers_may_differ_in_layout_but_not_in_model_or_cache_format(start):
    def against(other, weights="a"):
        return difference(facts_of(first, weights="a"), facts_of(other, weights=weights))

    first = start("-dp 2")
    assert against(start("-tp 4 --max-num-seqs 2")) is None
    assert "--kv-cache-dtype" in against(start("--kv-cache-dtype fp8"))
    assert "--speculative-config" in against(replace(first, drafts=1))
    assert "config" in against(replace(first, model=replace(first.model, norm_eps=1.0)))
    assert "weights" in against(first, weights="b")


def test_a_fine_tune_of_one_matrix_changes_the_fingerprint(tmp_path):
    def of(query):
        save_file({"norm": np.ones(8, np.float32), "q_proj": query}, tmp_path / "model.safetensors")
        return fingerprint(Folder(tmp_path))

    query = np.eye(64, dtype=np.float32)
    assert of(query) == of(query.copy())
    assert of(query) != of(query + 1e-3)
