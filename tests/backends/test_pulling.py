"""A pull's events, as engines of different ages send them. The tests cannot reach a registry, so a mock sends them."""

import io
import sys
from types import SimpleNamespace

import docker.errors
import pytest

from sandbox import BackendError
from sandbox._backends.docker.images import base_image
from sandbox._policy.sections import Container


def events(*, has_progress):
    yield {"status": "Pulling from library/example", "id": "latest"}
    yield {"status": "Already exists", "progressDetail": {}, "id": "old"}
    yield from ({"status": "Pulling fs layer", "progressDetail": {}, "id": layer} for layer in "abc")
    for layer in "abc":
        for current in range(200):
            drawn = {"progress": "[=>  ]"} if has_progress else {}
            yield {"status": "Downloading", "progressDetail": {"current": current, "total": 200}, "id": layer, **drawn}
        yield {"status": "Download complete", "progressDetail": {"hidecounts": True}, "id": layer}
        yield {"status": "Extracting", "progressDetail": {"current": 1, "units": "s"}, "id": layer}
        yield {"status": "Pull complete", "progressDetail": {}, "id": layer}
    yield {"status": "Status: Downloaded newer image for example:latest"}


def pull(sent, report):
    pulled = []

    def inspect_image(name):
        if not pulled or "error" in pulled[-1]:
            raise docker.errors.NotFound(name)
        return {"Id": "pulled"}

    def stream(*arguments, **options):
        pulled.extend(sent)
        return pulled

    base_image(SimpleNamespace(inspect_image=inspect_image, pull=stream), Container(image="example"), report)


@pytest.mark.parametrize("has_progress", [True, False], ids=["Docker 28", "Docker 29"])
def test_a_pull_is_one_bar_that_grows(has_progress):
    lines = []
    pull(events(has_progress=has_progress), lines.append)
    assert lines[0] == "Pulling the image example; this happens once"
    assert [line.rpartition(" ")[2] for line in lines[1:]] == [f"{percent}%" for percent in range(10, 101, 10)]


def test_a_pull_that_fails_says_why_and_fills_no_bar():
    lines = []
    with pytest.raises(BackendError, match="no space left"):
        pull([*events(has_progress=False), {"error": "no space left"}], lines.append)
    assert lines[-1].endswith(" 90%")


def test_a_terminal_shows_the_bar_on_one_line(monkeypatch):
    from sandbox._cli.progress import show_progress

    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    pull(events(has_progress=False), show_progress)
    assert (terminal.getvalue().count("\n"), terminal.getvalue().count("\r")) == (2, 9)
