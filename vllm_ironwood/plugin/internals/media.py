"""Fetches a request's images and videos only from the domains in --allowed-media-domains.

To vLLM an empty list means every host, including those that only the server can reach.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from urllib3.util import Url
from vllm.connections import HTTPConnection
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector

from vllm_ironwood.plugin.internals.checks import require

require(MediaConnector, "_assert_url_in_allowed_media_domains")
require(HTTPConnection, "get_async_response")

ANY_DOMAIN = "*"


def restrict_media() -> None:
    """Every route that takes a URL gets its connector from this registry, where "http" is the default."""
    MEDIA_CONNECTOR_REGISTRY.register("http")(ListedDomains)
    # vLLM checks only the first URL against the list, so a redirect could lead anywhere.
    os.environ.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")


class RedirectIsAnError(HTTPConnection):
    """With redirects off, vLLM would decode a redirect's body and tell the client that its file is damaged."""

    async def get_async_response(self, url: str, **options: Any) -> Any:
        return _unless_redirected(await super().get_async_response(url, **options))


@asynccontextmanager
async def _unless_redirected(request: Any) -> AsyncIterator[aiohttp.ClientResponse]:
    async with request as response:
        if 300 <= response.status < 400:
            raise VLLMValidationError(
                f"The media URL redirects (HTTP {response.status}), and this server follows no redirects; "
                "send the file's final URL, or the file itself as a data: URL."
            )
        yield response


CONNECTION = RedirectIsAnError()  # vLLM makes a connector for each request, and they share one pool of sockets


class ListedDomains(MediaConnector):
    def __init__(self, **settings: Any) -> None:
        super().__init__(connection=CONNECTION, **settings)

    def _assert_url_in_allowed_media_domains(self, url_spec: Url) -> None:
        listed = {domain.lower() for domain in self.allowed_media_domains}
        if ANY_DOMAIN not in listed and url_spec.hostname not in listed:
            raise VLLMValidationError(
                f"This server fetches no media from {url_spec.hostname}; send the file as a data: URL, "
                "or have the operator add that domain to --allowed-media-domains."
            )
