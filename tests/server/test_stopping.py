import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from vllm_ironwood.cli.demo import START_SECONDS, local_server, loopback
from vllm_ironwood.demo import MODEL_FOLDER

TOKENS = 200
SMALL = ["--max-num-seqs", "2", "--max-num-batched-tokens", "16"]


def tokens_received(stream):
    *_, usage, done = filter(None, stream.iter_lines())
    assert done == b"data: [DONE]"
    return json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"]


@pytest.mark.thorough
def test_several_api_servers_finish_their_streams_through_a_refused_sleep_and_sigterm(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    flags = ["--api-server-count", "2", "--shutdown-timeout", "600", *SMALL]
    body = {"prompt": [1], "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    log = tmp_path / "log"
    others = psutil.Process().children()
    with local_server(MODEL_FOLDER, flags, log=log) as url, ThreadPoolExecutor() as threads:
        (server,) = (child for child in psutil.Process().children() if child not in others)
        deadline = time.monotonic() + START_SECONDS
        while log.read_text().count("Application startup complete") < 2:
            assert time.monotonic() < deadline
            time.sleep(0.5)
        assert loopback().post(f"{url}/sleep?level=0", timeout=300).ok  # so that no stream ends before the signal
        streams = [loopback().post(f"{url}/v1/completions", json=body, stream=True, timeout=300) for _ in range(6)]
        assert loopback().post(f"{url}/sleep", timeout=300).status_code == 400
        assert loopback().post(f"{url}/wake_up", timeout=300).ok
        server.terminate()
        assert list(threads.map(tokens_received, streams)) == [TOKENS] * 6
        assert server.wait(timeout=300) == 0


@pytest.mark.thorough
def test_with_no_timeout_sigterm_ends_every_stream_with_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    body = {"prompt": [1], "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    others = psutil.Process().children()
    with local_server(MODEL_FOLDER, SMALL, log=tmp_path / "log") as url:
        (server,) = (child for child in psutil.Process().children() if child not in others)
        assert loopback().post(f"{url}/sleep?level=0", timeout=300).ok
        streams = [loopback().post(f"{url}/v1/completions", json=body, stream=True, timeout=300) for _ in range(6)]
        server.terminate()
        for stream in streams:
            *_, last, done = filter(None, stream.iter_lines())
            assert (b'"error"' in last or b'"abort"' in last, done) == (True, b"data: [DONE]"), last
        assert server.wait(timeout=300) == 0
