"""Asks an endpoint what the load tool does not: whether it will take the workload, and how its cache is doing."""

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import requests
from prometheus_client.parser import text_string_to_metric_families

from vllm_ironwood.pilot.prompts import Request
from vllm_ironwood.pilot.settings import Endpoint

CONNECT_SECONDS = 5
REPLY_SECONDS = 15
PREFILL_SECONDS = 600
BY_SOURCE = "vllm:prompt_tokens_by_source_total"
# Of prompt tokens: all, and those that were cached. The first that a server publishes is used. vLLM's
# external_prefix_cache_hits_total is not here, because it counts a KV transfer at its start, even one that then fails.
CACHE_COUNTERS = {
    BY_SOURCE: "vllm:prompt_tokens_cached_total",  # on our decode server, the prefill server's hits
    "vllm:prefix_cache_queries_total": "vllm:prefix_cache_hits_total",
    "sglang:prompt_tokens_total": "sglang:cached_tokens_total",
}
TRANSFER_SOURCE = "external_kv_transfer"
REDACTED = "[API key]"


class CacheCounts(NamedTuple):
    queried: float
    hit: float
    transferred: float  # from an offload tier or a prefill server


@dataclass(frozen=True)
class Client:
    endpoint: Endpoint
    key: str | None = field(repr=False)

    @classmethod
    def of(cls, endpoint: Endpoint) -> "Client":
        variable = endpoint.api_key_env
        key = os.environ.get(variable, "").strip() if variable else None
        if key == "":
            shown = variable if str(variable).isupper() else "the variable in api_key_env"  # it may be the key itself
            raise ValueError(f"Endpoint {endpoint.name!r} takes its API key from {shown}, which is not set; export it.")
        return cls(endpoint, key)

    def __str__(self) -> str:
        return f"Endpoint {self.endpoint.name!r} at {self.endpoint.url}"

    def redact(self, text: str) -> str:
        """A server may repeat the key in an error."""
        return text.replace(self.key, REDACTED) if self.key else text

    def checkpoint(self) -> str | None:
        """What the server loaded under the model's name, if it tells."""
        reply = self._send("GET", f"{self.endpoint.url}/v1/models")
        try:
            roots = {model["id"]: model.get("root") for model in reply.json()["data"]}
        except (ValueError, LookupError, TypeError):
            return None  # gateways often list no models, and `try_request` will show whether this is a server at all
        if roots and self.endpoint.model not in roots:
            raise ValueError(f"{self} has no model {self.endpoint.model!r}; choose from {', '.join(roots)}.")
        return roots.get(self.endpoint.model)

    def try_request(self, request: Request) -> None:
        """Raise the server's own reason if it refuses. The load tool would report only the status."""
        body = {"model": self.endpoint.model, "messages": request.messages, "max_completion_tokens": request.max_tokens}
        body |= {"stream": True} | request.options | self.endpoint.extra_body
        url = f"{self.endpoint.url}/v1/chat/completions"
        with self._send("POST", url, seconds=PREFILL_SECONDS, json=body, stream=True) as reply:
            if not reply.ok:
                raise ValueError(
                    f"{self} refuses the pilot's longest request with HTTP {reply.status_code}: "
                    f"{self.redact(reply.text)[:500]}\nCheck its url, or change the workload or the server to suit."
                )

    def cache_counts(self) -> CacheCounts | None:
        """Since the server started. None if it publishes no such counters."""
        try:
            reply = self._send("GET", self.endpoint.metrics_url or f"{self.endpoint.url}/metrics")
            samples = [sample for family in text_string_to_metric_families(reply.text) for sample in family.samples]
        except (OSError, ValueError):
            return None
        by_source = [one for one in samples if one.name == BY_SOURCE]
        transferred = sum(one.value for one in by_source if one.labels.get("source") == TRANSFER_SOURCE)
        for queried, hit in CACHE_COUNTERS.items():
            if totals := [one.value for one in samples if one.name == queried]:
                return CacheCounts(sum(totals), sum(one.value for one in samples if one.name == hit), transferred)
        return None

    def _send(self, method: str, url: str, *, seconds: float = REPLY_SECONDS, **options: Any) -> requests.Response:
        own = url.startswith(f"{self.endpoint.url}/")  # the metrics may be another host's
        headers = {"Authorization": f"Bearer {self.key}"} if self.key and own else {}
        try:
            reply = requests.request(method, url, headers=headers, timeout=(CONNECT_SECONDS, seconds), **options)
        except requests.RequestException as error:
            cause: BaseException = error
            while inner := cause.__cause__ or cause.__context__:
                cause = inner
            raise OSError(
                f"{self} does not answer ({self.redact(str(cause))}); start it, or correct its url."
            ) from None
        if reply.status_code == requests.codes.unauthorized:
            remedy = f"check {self.endpoint.api_key_env}" if self.key else "name its variable in api_key_env"
            raise ValueError(f"{self} wants a valid API key; {remedy}.")
        return reply
