"""What two servers must have in common for one to use the other's caches. The layout is not among it."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata

from vllm_ironwood.compilation.cache_key import digest
from vllm_ironwood.specs import Deployment

WEIGHTS = "the weights, hashed"


def facts_of(deployment: Deployment, *, weights: str) -> dict[str, str]:
    return {
        "the release": metadata.version("vllm-ironwood"),
        "the model's config, hashed": digest(repr(replace(deployment.model, vision=None)).encode())[:16],
        WEIGHTS: weights,
        "--dtype": deployment.dtype,
        "--kv-cache-dtype": deployment.paged.dtype,
        "--block-size": str(deployment.paged.page_tokens),
        "--mamba-ssm-cache-dtype": deployment.recurrent.state_dtype,
        "--speculative-config": "given" if deployment.drafts else "not given",
    }


def difference(prefill: Mapping[str, str], decode: Mapping[str, str]) -> str | None:
    for name, value in prefill.items():
        if value != (other := decode.get(name, "unknown")):
            return f"the servers differ in {name}: {value} for prefill and {other[:80]} for decode; start both alike"
    return None
