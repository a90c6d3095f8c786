"""Asks a running server what it serves, so that a long run's mistakes show before it starts."""

import os
from dataclasses import dataclass

import requests


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str  # the name that requests give
    checkpoint: str  # the folder or hub name that the server loaded
    max_model_len: int


def find_endpoint(url: str) -> Endpoint:
    """vLLM's client and lm-eval read the same variable for the key."""
    url = url.rstrip("/").removesuffix("/v1")
    key = os.environ.get("OPENAI_API_KEY")
    try:
        reply = requests.get(f"{url}/v1/models", headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=10)
        if reply.status_code == requests.codes.unauthorized:
            raise SystemExit(f"{url} refused the request. Set OPENAI_API_KEY to the server's API key.")
        reply.raise_for_status()
        model = reply.json()["data"][0]
        return Endpoint(url, model["id"], model["root"], int(model["max_model_len"]))
    except (requests.RequestException, LookupError, TypeError) as error:
        raise SystemExit(
            f"No vLLM server answers at {url}: {error}\nWait until it is healthy, and give its URL as http://HOST:PORT."
        ) from error
