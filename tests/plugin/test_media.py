"""Which hosts the API server's connector may fetch from. tests/server/test_manifests_over_http.py does the fetching."""

import pytest
from urllib3.util import parse_url
from vllm.exceptions import VLLMValidationError

from vllm_ironwood.plugin.internals.media import ListedDomains


def check(url, listed):
    ListedDomains(allowed_media_domains=listed)._assert_url_in_allowed_media_domains(parse_url(url))


@pytest.mark.parametrize(
    ("url", "listed"),
    [
        ("http://localhost/a", ["127.0.0.1", "localhost"]),
        ("https://LOCALHOST:8443/a", ["LocalHost"]),
        ("http://127.0.0.1/a", ["*"]),
    ],
)
def test_a_listed_domain_is_accepted_in_any_case_and_on_any_port_and_a_star_lists_all(url, listed):
    check(url, listed)
    with pytest.raises(VLLMValidationError):
        check(url, [])


@pytest.mark.parametrize(
    ("url", "listed"),
    [
        ("http://localhost/a", None),
        ("http://sub.localhost/a", ["localhost"]),
        ("http://localhost@127.0.0.1/a", ["localhost"]),
        ("http://127.0.0.1/localhost", ["localhost"]),
        ("http://127.0.0.11/a", ["127.0.0.1"]),
    ],
)
def test_any_other_host_is_refused_with_the_remedy(url, listed):
    with pytest.raises(VLLMValidationError, match=r"send the file as a data: URL.*--allowed-media-domains"):
        check(url, listed)
