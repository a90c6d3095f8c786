"""What the API server makes of X-data-parallel-rank before vLLM reads a request."""

import pytest
from fastapi import Request
from starlette.testclient import TestClient
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_ironwood.plugin.internals.pins import PIN_PREFIX, RANK_HEADER, SESSION_HEADER
from vllm_ironwood.plugin.server.bodies import PINNABLE

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def client():
    """vLLM's app for four ranks, whose routes answer with what reached them."""

    async def echo(request: Request):
        return [request.headers.get(RANK_HEADER), request.headers.getlist(SESSION_HEADER), await request.json()]

    app = build_app(make_arg_parser(FlexibleArgumentParser()).parse_args([]), ("generate",))
    app.state.ranks = 4
    app.router.routes.clear()
    app.post("/{route:path}")(echo)
    return TestClient(app)


@pytest.mark.parametrize("route", sorted(PINNABLE))
def test_the_rank_replaces_a_clients_own_session_id(client, route):
    headers = {RANK_HEADER: "3", SESSION_HEADER: "mine"}
    response = client.post(route, json={"session_id": "mine", "model": "é"}, headers=headers)
    assert response.json() == [None, [f"{PIN_PREFIX}3"], {"session_id": None, "model": "é"}]


@pytest.mark.parametrize("values", [["4"], ["-1"], ["1.0"], ["one"], [""], [b"\xb2"], ["9" * 5000], ["1", "2"]])
def test_a_bad_rank_gets_400_with_the_range(client, values):
    response = client.post(CHAT, json={"stream": True}, headers=[(RANK_HEADER, value) for value in values])
    assert (response.status_code, "from 0 to 3" in response.text) == (400, True)


def test_a_session_id_cannot_pass_for_a_rank(client):
    pin = f"{PIN_PREFIX}9"
    assert client.post(CHAT, json={"session_id": pin}).status_code == 400
    assert client.post(CHAT, json={}, headers={SESSION_HEADER: pin}).status_code == 400
    assert client.post(CHAT, json={"vllm_xargs": {"session_id": pin}}).status_code == 400


def test_a_request_with_no_rank_is_left_as_it_is(client):
    response = client.post(CHAT, json={"session_id": "a"}, headers={SESSION_HEADER: "b"})
    assert response.json() == [None, ["b"], {"session_id": "a"}]
