"""Errors and notices carry the data that the command line acts on."""

import copy
import json
import socket

import pytest

from sandbox import RequestError, SyncSandbox
from sandbox._base.errors import error_from_json, error_to_json
from sandbox._base.results import Notice, notices_with
from tests.support import cli, on, policy_file, policy_for


def test_an_errors_details_survive_json():
    details = {"host_port": 80, "reasons": ["one", "two"]}
    received = error_from_json(json.loads(json.dumps(error_to_json(RequestError("No.", details=details)))))
    assert (type(received), received.details) == (RequestError, details)


@pytest.mark.parametrize("details", ["text", [1], {"a": {"b": 1}}, {"a": [[1]]}, {"a": "x" * 5000}])
def test_details_that_are_not_small_and_plain_are_dropped(details):
    assert error_from_json({"message": "No.", "details": details}).details == {}


@on("bubblewrap")
def test_a_notice_keeps_its_data_without_secrets(backend, workspace, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "very-secret-value")
    secrets = {"A_TOKEN": {"from_env": "A_TOKEN"}}
    with SyncSandbox(workspace, policy_for(backend, secrets=secrets)) as box:
        box.notify(Notice("Denied.", "host_denied", destination="very-secret-value.example.com"))
        (notice,) = notices_with("host_denied", copy.deepcopy(box.notices))
    assert json.dumps(notice) == '"Denied."'
    assert notice.details["destination"].endswith(".example.com")
    assert "very-secret-value" not in notice.details["destination"]


@on("bubblewrap")
def test_a_taken_port_is_told_in_the_command_lines_terms(backend, workspace, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = f"{taken.getsockname()[1]}:3000"
        done = cli("run", "-w", workspace, "-p", policy_file(tmp_path, backend), "--publish", ports, "--", "true")
    assert done.returncode == 125
    assert "Pass --publish 0:3000 for any free one." in done.stderr
