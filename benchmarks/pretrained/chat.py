"""Asks a server of the converted checkpoint one question, and holds its logprobs to the original model's.

    python -m benchmarks.pretrained.chat http://127.0.0.1:8000

Exits with 1 if any differs by more than 0.001, so serve the BF16 checkpoint with --dtype float32.
"""

import argparse
import os
from typing import Any

import requests
import torch
from transformers import AutoTokenizer, LlamaForCausalLM

from benchmarks.endpoint import Endpoint, find_endpoint
from benchmarks.pretrained.convert import ORIGINAL, load_original
from benchmarks.pretrained.recordings import original_logprobs, require_close
from vllm_ironwood.cli.plan_flags import positive

TOP_LOGPROBS = 5


def ask(endpoint: Endpoint, messages: list[dict[str, str]], *, max_tokens: int) -> dict[str, Any]:
    """Return the reply's one choice. There is no time limit, since interpreted kernels take minutes for a token."""
    body = {
        "model": endpoint.model,
        "messages": messages,
        "max_tokens": max_tokens,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": TOP_LOGPROBS,
        "return_tokens_as_token_ids": True,
    }
    key = os.environ.get("OPENAI_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        reply = requests.post(f"{endpoint.url}/v1/chat/completions", json=body, headers=headers)
    except requests.RequestException as error:
        raise SystemExit(f"{endpoint.url} did not answer: {error}\nIts log should say why.") from error
    if not reply.ok:
        raise SystemExit(f"{endpoint.url} answered with HTTP {reply.status_code}: {reply.text}")
    return reply.json()["choices"][0]


def check_answer(answer: list[dict[str, Any]], prompt_ids: list[int], original: LlamaForCausalLM) -> float:
    """Return the largest error over each token of `answer` and the likeliest ones in its place."""

    def token_id(entry: dict[str, Any]) -> int:
        return int(entry["token"].removeprefix("token_id:"))

    logprobs = original_logprobs(original, prompt_ids + [token_id(step) for step in answer])[-len(answer) :]
    served = []
    expected = []
    for step, step_logprobs in zip(answer, logprobs, strict=True):
        for entry in (step, *step["top_logprobs"]):
            served.append(entry["logprob"])
            expected.append(step_logprobs[token_id(entry)])
    return require_close(torch.tensor(served), torch.stack(expected), "The server and the original model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server, as http://HOST:PORT")
    parser.add_argument("--question", default="What is the capital of France?", help="(default: %(default)s)")
    parser.add_argument("--max-tokens", type=positive, default=4, help="of the answer (default: %(default)s)")
    args = parser.parse_args()
    endpoint = find_endpoint(args.url)
    # Without a system message the template adds a long one.
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": args.question}]
    prompt = AutoTokenizer.from_pretrained(ORIGINAL).apply_chat_template(messages, add_generation_prompt=True)
    choice = ask(endpoint, messages, max_tokens=args.max_tokens)
    print(choice["message"]["content"])
    answer = choice["logprobs"]["content"]
    error = check_answer(answer, prompt["input_ids"], load_original())
    print(f"Over {len(answer)} tokens, no logprob is more than {error:.2g} from that of {ORIGINAL} in transformers.")


if __name__ == "__main__":
    main()
