"""Runs `vllm bench serve`'s benchmark on given chats. Its command line could send only one message for each request."""

import asyncio
import contextlib
import io
import math
import resource
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import aiohttp
import vllm
from vllm.benchmarks.datasets import SampleRequest
from vllm.benchmarks.lib.endpoint_request_func import ASYNC_REQUEST_FUNCS, RequestFuncInput, RequestFuncOutput
from vllm.benchmarks.serve import TaskType, benchmark
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.system_utils import set_env_var

from vllm_ironwood.pilot.client import PREFILL_SECONDS, Client
from vllm_ironwood.pilot.measure import Load
from vllm_ironwood.pilot.prompts import Request
from vllm_ironwood.pilot.settings import Goals
from vllm_ironwood.pilot.store import Outcome
from vllm_ironwood.plugin.internals.checks import require_source

require_source("benchmarks/serve.py", "ASYNC_REQUEST_FUNCS[endpoint_type]")

KEY_VARIABLE = "OPENAI_API_KEY"  # unless it is empty, the tool sends it to any endpoint that has no key of its own
BACKEND = "ironwood-pilot"


def bench_serve(client: Client, requests: Sequence[Request], *, concurrency: int, goals: Goals) -> Load:
    endpoint = client.endpoint
    # With a length of 0 here, a prompt's length can only be the server's own count.
    samples = [
        SampleRequest(
            "", 0, one.max_tokens, chat_messages=one.messages, request_overrides=one.options | endpoint.extra_body
        )
        for one in requests
    ]
    patience = max(PREFILL_SECONDS, goals.first_token_seconds or 0, goals.end_to_end_seconds or 0)
    ASYNC_REQUEST_FUNCS[BACKEND] = partial(_chat, silent_seconds=patience)
    run = benchmark(
        task_type=TaskType.GENERATION,
        endpoint_type=BACKEND,
        api_url=f"{endpoint.url}/v1/chat/completions",
        base_url=endpoint.url,
        model_id=endpoint.model,
        model_name=endpoint.model,
        tokenizer=_no_tokenizer,
        input_requests=samples,
        logprobs=None,
        request_rate=math.inf,
        burstiness=1,
        disable_tqdm=not sys.stderr.isatty(),
        num_warmups=0,  # its own would count towards the cache's hit rate
        profile=False,
        selected_percentile_metrics=["ttft", "tpot", "itl", "e2el"],
        selected_percentiles=[50, 90, 99],
        ignore_eos=False,
        goodput_config_dict=_goals_ms(goals),
        max_concurrency=concurrency,
        lora_modules=None,
        extra_headers={"Authorization": f"Bearer {client.key}"} if client.key else None,
        extra_body=None,
        ready_check_timeout_sec=0,
    )
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # each request in flight takes one
    freeze_gc_heap()  # as the command does: a collection's pause would count as the server's latency
    with set_env_var(KEY_VARIABLE, ""), contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All requests failed")
        with asyncio.Runner() as runner:
            # When interrupted, the tool leaves its session open, and asyncio would print a complaint.
            runner.get_loop().set_exception_handler(lambda *_: None)
            result = runner.run(run)
    return Load(
        tool=f"vllm bench serve {vllm.__version__}",
        summary={name: float(value) for name, value in result.items() if isinstance(value, int | float)},
        outcomes=[_outcome(result, index, client) for index in range(len(samples))],
        printed=client.redact(printed.getvalue()),
    )


async def _chat(
    request_func_input: RequestFuncInput, session: aiohttp.ClientSession, *, silent_seconds: float, **options: Any
) -> RequestFuncOutput:
    """The tool's own request, which by itself would wait six hours for a server that has gone silent."""
    timeout = aiohttp.ClientTimeout(total=session.timeout.total, sock_read=silent_seconds)
    impatient = SimpleNamespace(post=partial(session.post, timeout=timeout))
    output = await ASYNC_REQUEST_FUNCS["openai-chat"](request_func_input, impatient, **options)
    if aiohttp.SocketTimeoutError.__name__ in output.error:
        output.error = f"The server sent nothing for {silent_seconds:g} s"
    return output


def _no_tokenizer(text: str, **_: Any) -> SimpleNamespace:
    """Given None, the tool leaves out most latencies. It calls this only for a server that we then refuse."""
    return SimpleNamespace(input_ids=[0])


def _goals_ms(goals: Goals) -> dict[str, float]:
    speed = goals.tokens_per_second_per_user
    seconds = {"ttft": goals.first_token_seconds, "tpot": speed and 1 / speed, "e2el": goals.end_to_end_seconds}
    return {name: 1e3 * limit for name, limit in seconds.items() if limit}


def _outcome(result: dict[str, Any], index: int, client: Client) -> Outcome:
    # Only a failure has no output tokens. Its error may be empty, or a whole traceback.
    error = result["errors"][index].strip().rpartition("\n")[2] or "An HTTP error with no reason"
    return Outcome(
        error=None if result["output_lens"][index] else client.redact(error),
        input_tokens=result["input_lens"][index],
        output_tokens=result["output_lens"][index],
        first_token_seconds=result["ttfts"][index],
        end_to_end_seconds=result["latencies"][index],
        answer=client.redact(result["generated_texts"][index]),
    )
