"""A trainer in another process than the server: vLLM's own client sends the updates, and OpenAI's the requests."""

import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.sparse_disk_engine import SparseDiskTrainerInitInfo

from tests.checkpoint.test_updates import patch_of
from tests.engines import tokens
from tests.oracle import FLOAT32_LIMIT, write_checkpoint
from tests.server.test_two_hosts import PATIENCE_SECONDS, follower
from tests.small import TINY
from tests.updates.trainers import trained
from vllm_ironwood.cli.demo import local_server, loopback

pytestmark = pytest.mark.thorough

FLAGS = [
    *"-dp 2 -tp 2 --dtype float32 --max-num-seqs 2 --max-num-batched-tokens 32 --block-size 128".split(),  # noqa: SIM905
    *("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}'),
    *("--enable-sleep-mode", "--weight-transfer-config", '{"backend": "sparse_disk"}'),
]
LEADER_FLAGS = ["--api-server-count", "1", "--enable-prompt-tokens-details"]
PROMPT = tokens(np.random.default_rng(0), 140)


class Server:
    def __init__(self, url):
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=PATIENCE_SECONDS)
        self.model = self.client.models.list().data[0].id

    def post(self, route, **body):
        return loopback().post(f"{self.url}/{route}", json=body, timeout=PATIENCE_SECONDS)

    def do(self, route, **body):
        response = self.post(route, **body)
        assert response.status_code == 200, response.text

    def refusal(self, route, **body):
        response = self.post(route, **body)
        assert response.status_code == 400, response.text
        return response.json()["error"]["message"]

    def reload(self, folder):
        self.do("collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})

    def complete(self, max_tokens, **options):
        extra = {"ignore_eos": True, "return_token_ids": True}
        return self.client.completions.create(
            model=self.model,
            prompt=PROMPT,
            max_tokens=max_tokens,
            temperature=0,
            logprobs=0,
            extra_body=extra,
            **options,
        )

    def cached_tokens(self, checkpoint):
        """Of a request that must be answered as `checkpoint` would."""
        answer = self.complete(4)
        (choice,) = answer.choices
        assert checkpoint.errors(PROMPT, choice.token_ids, choice.logprobs.token_logprobs).max() < FLOAT32_LIMIT
        return answer.usage.prompt_tokens_details.cached_tokens


@pytest.fixture
def old(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / "old").mkdir()
    return write_checkpoint(tmp_path / "old", with_draft=True, **TINY)


def update_beside_a_stream(server, old, new, folder):
    token_ids = []
    logprobs = []
    for index, chunk in enumerate(server.complete(300, stream=True)):
        token_ids += chunk.choices[0].token_ids
        logprobs += chunk.choices[0].logprobs.token_logprobs
        if index == 0:
            server.reload(folder)
    are_old, are_new = (own.errors(PROMPT, token_ids, logprobs) < FLOAT32_LIMIT for own in (old, new))
    switch = np.argmin(are_old)
    assert len(token_ids) == 300 and switch > 0 and are_new[switch:].all()


def train_against(server, old, tmp_path):
    new = trained(old, seed=1)
    new.model.save_pretrained(tmp_path / "new")
    assert [server.cached_tokens(old) for _ in range(2)] == [0, 128]
    absent = {"weights_path": str(tmp_path / "absent")}
    assert "is no folder" in server.refusal("collective_rpc", method="reload_weights", kwargs=absent)
    assert server.cached_tokens(old) == 128
    update_beside_a_stream(server, old, new, tmp_path / "new")
    server.reload(old.folder)
    assert server.cached_tokens(old) == 0

    server.do("sleep?level=1")
    with ThreadPoolExecutor(1) as clients:
        early = clients.submit(server.cached_tokens, old)
        server.do("wake_up?tags=weights")
        with pytest.raises(TimeoutError):
            early.result(timeout=1)
        server.do("wake_up?tags=kv_cache")
        assert early.result() == 0
    server.do("pause")
    server.do("release_kv_cache_memory")
    assert server.post("resume").status_code != 200
    server.do("wake_up")
    server.do("sleep?level=2")
    server.do("wake_up")
    with pytest.raises(openai.InternalServerError, match="reload_weights") as unserved:
        server.complete(1)
    assert unserved.value.status_code == 503
    assert loopback().get(f"{server.url}/health", timeout=PATIENCE_SECONDS).status_code == 200

    assert "init_weight_transfer_engine first" in server.refusal("start_weight_update")
    assert "needs 'patch_dir'" in server.refusal("init_weight_transfer_engine", init_info={})
    info = SparseDiskTrainerInitInfo(rank=0, patch_dir=str(tmp_path))
    trainer = WeightTransferTrainerFactory.trainer_init(info, client=HTTPVLLMWeightSyncClient(server.url))
    for _ in range(2):
        trainer.publish(change_some(old.model))
        trainer.publish(change_some(old.model))
        trainer.send_weights()
        assert [server.cached_tokens(old) for _ in range(2)] == [0, 128]
    for version, reason in (5, "publish each version"), (1, "has had version 4"), ("4", "a whole number"):
        server.do("start_weight_update")
        assert reason in server.refusal("update_weights", update_info={"version": version})
    assert server.cached_tokens(old) == 128


def change_some(model):
    """The checkpoint is bfloat16, and so are its patches."""
    patches = []
    for name, tensor in model.named_parameters():
        if tensor.ndim > 1:
            before = tensor.data.bfloat16()
            tensor.data *= torch.where(torch.rand(tensor.shape) < 0.05, -1, 1)
            patches.append(patch_of(name, before, tensor.data.bfloat16()))
    return patches


def test_a_trainer_drives_a_server(old, tmp_path):
    with local_server(old.folder, FLAGS + LEADER_FLAGS, log=tmp_path / "log") as url:
        train_against(Server(url), old, tmp_path)


def test_a_trainer_drives_two_hosts(old, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [*FLAGS, "--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(port)]
    with (
        follower(old.folder, flags, log=tmp_path / "follower.log"),
        local_server(old.folder, flags + LEADER_FLAGS, log=tmp_path / "leader.log") as url,
    ):
        train_against(Server(url), old, tmp_path)


def test_the_examples_reward_rises_and_its_logprobs_agree():
    example = Path(__file__).parents[2] / "examples" / "training" / "reinforce.py"
    printed = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
    rewards, gaps = np.array(re.findall(r"reward (\S+)  logprob gap (\S+)", printed), float).T
    assert rewards[0] < 0.7 and rewards[-1] > 0.9
    assert gaps.max() < 1e-3
