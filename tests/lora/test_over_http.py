"""Real servers, driven by the `openai` client."""

import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.lora.adapters import rewrite
from tests.oracle import FLOAT32_LIMIT
from tests.server.test_two_hosts import follower
from vllm_ironwood.cli.demo import local_server, loopback

pytestmark = pytest.mark.thorough

FLAGS = ["--dtype", "float32", "--max-num-seqs", "4", "--max-num-batched-tokens", "16", "--served-model-name", "base"]
FLAGS += ["--enable-lora", "--max-lora-rank", "8", "--block-size", "128"]
PROMPT = [*range(140)]


def client_of(url):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=http)


def assert_answers_as(url, model, tuned, *, max_tokens=4):
    """Each call has a connection of its own, which any of the API servers may take."""
    extra = {"ignore_eos": True, "return_token_ids": True}
    with client_of(url) as client:
        answer = client.completions.create(
            model=model, prompt=PROMPT, max_tokens=max_tokens, temperature=0, logprobs=0, extra_body=extra
        )
    (choice,) = answer.choices
    assert answer.model == model
    assert tuned.oracle.errors(PROMPT, choice.token_ids, choice.logprobs.token_logprobs).max() < FLOAT32_LIMIT


def test_adapters_are_loaded_replaced_refused_and_unloaded_while_a_request_goes_on(
    checkpoint, base, adapters, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    policy = shutil.copytree(adapters[1].folder, tmp_path / "policy")
    dora = rewrite(policy, tmp_path / "dora", use_dora=True)
    flags = [*FLAGS, "--max-loras", "2", "--lora-modules", f"static={adapters[0].folder}"]
    with local_server(checkpoint.folder, flags, log=tmp_path / "log") as url, ThreadPoolExecutor() as threads:

        def post(route, **body):
            return loopback().post(f"{url}/{route}", json=body, timeout=60)

        def load(path, **more):
            return post("v1/load_lora_adapter", lora_name="policy", lora_path=str(path), **more)

        running = threads.submit(assert_answers_as, url, "static", adapters[0], max_tokens=300)
        for refused in (load(dora), post("adapters", name="policy", src=str(dora))):
            assert refused.status_code == 400, refused.text
            assert re.fullmatch(r"Cannot serve .*DoRA.*then writes\.", refused.json()["error"]["message"])
        assert load(tmp_path / "nowhere").status_code == 404
        assert load(policy).ok
        assert [model.id for model in client_of(url).models.list()] == ["base", "static", "policy"]
        assert_answers_as(url, "policy", adapters[1])
        rewrite(adapters[2].folder, policy)
        assert load(policy, load_inplace=True).ok
        rewrite(adapters[0].folder, policy)  # no request reads the files again
        assert load(dora, load_inplace=True).status_code == 400
        assert_answers_as(url, "policy", adapters[2])
        assert post("v1/unload_lora_adapter", lora_name="policy").ok
        with pytest.raises(openai.NotFoundError):
            assert_answers_as(url, "policy", adapters[2])
        assert load(policy).ok
        assert_answers_as(url, "policy", adapters[0])
        assert_answers_as(url, "base", base)
        running.result()


def test_several_api_servers_serve_and_count_the_same_adapters(checkpoint, adapters, tmp_path):
    """There is one slot, and host memory for one adapter."""
    second = shutil.copytree(adapters[1].folder, tmp_path / "second")
    flags = [*FLAGS, "-dp", "2", "--lora-modules", f"tokens={adapters[0].folder}", f"second={second}"]
    with local_server(checkpoint.folder, flags, log=tmp_path / "log") as url:

        def metrics():
            return loopback().get(f"{url}/metrics", timeout=30).text

        def latest_adapters():
            labels = r'running_lora_adapters="(.*?)",waiting_lora_adapters="(.*?)"'
            series = re.findall(rf"^vllm:lora_requests_info{{.*{labels}}} (\S+)$", metrics(), re.MULTILINE)
            return max(series, key=lambda own: float(own[2]))[:2]

        def stream(model):
            more = {"max_tokens": 4000, "stream": True, "extra_body": {"ignore_eos": True}}
            return client_of(url).completions.create(model=model, prompt=[1], **more)

        for _ in range(3):
            assert_answers_as(url, "second", adapters[1])
            assert_answers_as(url, "tokens", adapters[0])
        with stream("tokens") as running:
            next(running)
            with stream("second"):
                assert any(latest_adapters() == ("tokens", "second") for _ in zip(range(200), running, strict=False))
        rewrite(adapters[2].folder, second)
        assert_answers_as(url, "tokens", adapters[0])
        with pytest.raises(openai.BadRequestError, match="has changed since it was loaded"):
            assert_answers_as(url, "second", adapters[1])
        assert sum(map(float, re.findall(r"^vllm:ironwood_step_tokens_total{.*} (\S+)$", metrics(), re.M))) > 2 * 140


def test_two_hosts_serve_an_adapter_and_outlive_a_bad_one(checkpoint, base, adapters, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [*FLAGS, *f"-dp 2 -tp 2 --nnodes 2 --master-addr 127.0.0.1 --master-port {port}".split()]
    dora = rewrite(adapters[0].folder, tmp_path / "dora", use_dora=True)
    with (
        follower(checkpoint.folder, flags, log=tmp_path / "follower.log"),
        local_server(checkpoint.folder, [*flags, "--api-server-count", "1"], log=tmp_path / "leader.log") as url,
        ThreadPoolExecutor() as threads,
    ):
        running = threads.submit(assert_answers_as, url, "base", base, max_tokens=100)
        for path, status in (dora, 400), (tmp_path / "nowhere", 404), (adapters[0].folder, 200):
            body = {"lora_name": "policy", "lora_path": str(path)}
            assert loopback().post(f"{url}/v1/load_lora_adapter", json=body, timeout=60).status_code == status
        assert_answers_as(url, "policy", adapters[0])
        running.result()
