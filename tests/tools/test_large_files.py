"""Notebooks, and files too large for the search of a tree."""

import base64
import json
import subprocess
import tracemalloc

import pytest

from sandbox import SandboxPolicy, SyncSandbox
from sandbox._tools.builtin import searchable

CODE = 'import numpy\nprint("é", 6 * 7)\nplot()'


@pytest.fixture
def call(workspace):
    """Call a tool on `n.ipynb`."""
    with SyncSandbox(workspace, SandboxPolicy(allow_bash=False)) as box:
        yield lambda tool, **arguments: box.call(tool, {"path": "n.ipynb", **arguments})


def notebook(code=CODE, plot_bytes=100, **layout):
    """By default as Jupyter saves it."""
    plot = {"image/png": base64.b64encode(bytes(plot_bytes)).decode(), "text/plain": ["<Figure>"]}
    outputs = [
        {"output_type": "stream", "name": "stdout", "text": ["é 42\n"]},
        {"output_type": "display_data", "data": plot, "metadata": {"source": "elsewhere"}},
        {"output_type": "error", "ename": "KeyError", "evalue": "1", "traceback": ["\x1b[0;31mKeyError\x1b[0m: 1"]},
    ]
    cells = [
        {"cell_type": "code", "metadata": {}, "outputs": outputs, "source": code.splitlines(keepends=True)},
        {"cell_type": "markdown", "metadata": {}, "source": "# The needle"},
    ]
    content = {"cells": cells, "metadata": {"kernelspec": {"name": "python3"}}, "nbformat": 4, "nbformat_minor": 4}
    return json.dumps(content, **(layout or {"indent": 1, "ensure_ascii": False})) + "\n"


def test_a_named_file_is_searched_whatever_its_size(call, workspace):
    (workspace / "n.ipynb").write_text(notebook(plot_bytes=4_500_000))
    line = int(subprocess.check_output(["grep", "-n", "needle", workspace / "n.ipynb"]).partition(b":")[0])
    assert [match["line"] for match in call("grep", pattern="needle").details["matches"]] == [line]
    in_the_tree = call("grep", pattern="needle", path=".").text
    assert "Not searched, for their size: n.ipynb" in in_the_tree
    assert "No matches." not in in_the_tree


def test_a_named_file_that_is_not_text_is_not_said_to_lack_the_pattern(call, workspace):
    with open(workspace / "n.ipynb", "wb") as file:
        file.write(b"needle\n" * 100_000)
        file.truncate(1 << 40)
    assert call("grep", pattern="needle").text.startswith("The file could not be searched")


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
@pytest.mark.parametrize("context", [0, 1, 5])
def test_blocks_change_nothing_of_a_result(call, workspace, monkeypatch, encoding, end, context):
    lines = ["é hit" if number % 7 in (0, 1) else "x" * (number % 5) for number in range(100)]
    (workspace / "n.ipynb").write_bytes(end.join(lines).encode(encoding))
    whole = call("grep", pattern="^é hit$", context=context)
    monkeypatch.setattr(searchable, "_MAX_WHOLE_FILE", 10)
    monkeypatch.setattr(searchable, "_BLOCK", 8)
    assert (whole.details["count"], call("grep", pattern="^é hit$", context=context)) == (30, whole)


def test_a_large_file_is_searched_in_flat_memory(call, workspace):
    (workspace / "n.ipynb").write_bytes(b"a line of hay\n" * 3_000_000 + b"needle")
    tracemalloc.start()
    found = call("grep", pattern="needle").details["matches"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ([match["line"] for match in found], peak < 20 << 20) == ([3_000_001], True)


@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}], ids=["Jupyter's", "one line"])
def test_a_notebook_is_read_and_edited_as_its_cells(call, workspace, layout):
    file = workspace / "n.ipynb"
    file.write_text(notebook(plot_bytes=4_500_000, **layout))
    shown = [line.partition("\t")[2] for line in call("read_file").details["content"].splitlines()]
    assert shown == [
        *("[Cell 1: code]", *CODE.splitlines()),
        *("[Output of cell 1]", "é 42"),
        *("[Output of cell 1]", "<Figure>", "[Left out: image/png]"),
        *("[Output of cell 1]", "KeyError: 1"),
        *("[Cell 2: markdown]", "# The needle"),
    ]
    assert not call("edit_file", old_string='numpy\nprint("é"', new_string='os\n\nprint("\\è"').is_error
    assert not call("edit_file", old_string="plot()", new_string='plot("x")').is_error
    assert not call("edit_file", old_string="needle", new_string="end").is_error
    expected = notebook('import os\n\nprint("\\è", 6 * 7)\nplot("x")', 4_500_000, **layout).replace("needle", "end")
    is_as_expected = file.read_text() == expected  # pytest would take minutes to show how they differ
    assert is_as_expected


def test_the_cells_are_never_saved_in_place_of_the_notebook(call, workspace):
    (workspace / "n.ipynb").write_text(notebook())
    call("read_file")
    assert "raw=true" in call("write_file", content=f"[Cell 1: code]\n{CODE}").text
    assert "raw=true" in call("edit_file", old_string="<Figure>", new_string='"').text
    assert (workspace / "n.ipynb").read_text() == notebook()
    assert not call("edit_file", old_string='"python3"', new_string='"julia"').is_error
    assert not call("write_file", content=notebook("1")).is_error


def test_the_json_can_be_read_and_repaired(call, workspace):
    (workspace / "n.ipynb").write_text(notebook())
    assert '"cell_type": "code"' in call("read_file", raw=True).text
    assert not call("edit_file", old_string='"cells": [', new_string='"cells": [[').is_error
    assert '"cells": [[' in call("read_file").text
    assert not call("edit_file", old_string="[[", new_string="[").is_error
    assert (workspace / "n.ipynb").read_text() == notebook()
