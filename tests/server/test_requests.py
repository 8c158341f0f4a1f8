"""What is refused before a route parses it."""

import json
import random

import pytest

from sandbox import PolicyError
from sandbox._server.bodies import require_simple
from sandbox._server.problems import Refusal
from sandbox._server.settings import load_settings
from tests.server.serving import refusal

_HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
_PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
_MANY = [1] * 21_000
_BODIES = {
    "run": {"command": _MANY},
    "tools/bash": {"command": _MANY},
    "checkpoints": {"label": _MANY},
    "rollback": {"to": _MANY},
    "mcp": {**_PING, "method": "tools/call", "params": {"name": "bash", "arguments": {"command": _MANY}}},
}


@pytest.mark.parametrize("route", _BODIES)
@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_of_too_many_values_is_refused(client, path, route, chunked):
    body = json.dumps(_BODIES[route]).encode()
    content = iter([body[:100], body[100:]]) if chunked else body
    response = client.post(f"{path}/{route}", content=content, headers=_HEADERS)
    assert refusal(response) == (400, "invalid_arguments")
    assert "body_values" in response.text


def test_punctuation_in_a_string_is_not_counted(client, path):
    text = ",[" * 21_000 + '\\"'
    assert not client.post(f"{path}/tools/write_file", json={"path": "a", "content": text}).json()["is_error"]
    assert client.get(f"{path}/files/a").text == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_no_string_hides_the_values_after_it(encoding):
    chance = random.Random(1)
    for _ in range(300):
        text = "".join(chance.choices('\\",[{:∢a', k=chance.randrange(8)))  # in UTF-16, ∢ has a quote's byte
        body = json.dumps([{text: text}, *range(8)], ensure_ascii=False).encode(encoding)
        require_simple(body, 10)
        with pytest.raises(Refusal, match="body_values"):
            require_simple(body, 9)


@pytest.mark.parametrize("body", [{"k" * 1025: 1}, [10**4000]], ids=["key", "number"])
def test_a_long_key_or_number_is_refused(body):
    require_simple(json.dumps({"k" * 1024: "v" * 5000}).encode(), 10)
    with pytest.raises(Refusal):
        require_simple(json.dumps(body).encode(), 10)


def test_mcp_refuses_a_foreign_origin(server, client, path):
    def ping(**headers):
        return client.post(f"{path}/mcp", json=_PING, headers=_HEADERS | headers)

    assert ping().status_code == ping(Origin="https://app.example.com").status_code == 200
    for origin in ("https://foreign.test", "null", "https://app.example.com.foreign.test"):
        assert refusal(ping(Origin=origin)) == (403, "foreign_origin")
    assert refusal(ping(Origin="http://rebound.test", Host="rebound.test")) == (403, "foreign_origin")


@pytest.mark.parametrize("origin", ["*", "app.example.com", "https://app.example.com/page"])
def test_what_is_no_origin_is_named(tmp_path, origin):
    with pytest.raises(PolicyError, match="--allow-origin"):
        load_settings([], [], tmp_path, None, None, False, [origin])
