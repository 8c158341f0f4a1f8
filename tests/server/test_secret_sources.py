"""A secret's file and command act on the server's own machine, so only the operator may name them."""

import json


def test_a_client_cannot_name_a_source(client, tmp_path):
    secret = {"from_command": ["touch", str(tmp_path / "ran")], "hosts": ["a.test"], "basic_user": "me"}
    settings = {"network": ["a.test"], "secrets": {"KEY": secret}}
    (tmp_path / "p.json").write_text(json.dumps(settings))
    for body in ({"policy": settings}, {"policy": str(tmp_path / "p.json")}, {"policy": "claude"}, settings):
        assert client.post("/v1/sandboxes", json=body).is_client_error, body
    assert client.post("/v1/sandboxes", json={"policy": "trusted"}).status_code == 201
    assert not (tmp_path / "ran").exists()
