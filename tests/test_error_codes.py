"""docs/errors.md lists exactly the error codes that the source has, and its exit statuses are true."""

import ast
import re

import pytest

from sandbox._backends.plan import OTHER_FILESYSTEM
from sandbox._base.errors import _FILE_CODES
from tests import support
from tests.support import REPOSITORY, require

PAGE = (REPOSITORY / "docs/errors.md").read_text()

# The expressions that give a code without spelling it out, and the codes that each can give.
COMPUTED = {
    "OTHER_FILESYSTEM": {OTHER_FILESYSTEM},
    "_FILE_CODES.get(errno, 'io_error')": {*_FILE_CODES.values(), "io_error"},
    "f'no_{kind[:-1]}'": {"no_view", "no_snapshot"},
}


def expressions_for_a_code(node, path):
    """The ways in which the source gives an error its code."""
    match node:
        case ast.keyword(arg="code", value=value):
            return [value]
        case ast.Assign(targets=[ast.Name(id="code")], value=ast.Constant() | ast.IfExp() as value):
            return [value]
        case ast.NamedExpr(target=ast.Name(id="error"), value=ast.IfExp() as value):
            return [value]
        case ast.Call(func=ast.Name(id="Refusal"), args=[_, value, _]) if "_server" in path.parts:
            return [value]
        case ast.Call(func=ast.Attribute(attr="failure"), args=[value, _]):
            return [value]
        case ast.keyword(arg="details", value=ast.Dict(keys=[ast.Constant(value="error")], values=values)):
            return values
    return []


def codes_of(expression):
    text = ast.unparse(expression)
    match expression:
        case ast.Constant(value=str(code)):
            return {code}
        case ast.IfExp(body=one, orelse=other):
            return codes_of(one) | codes_of(other)
        case _ if text in COMPUTED:
            return COMPUTED[text]
        case ast.JoinedStr():
            pytest.fail(f"Add {text} to COMPUTED.")
        case ast.Name(id=name) if name.isupper():
            pytest.fail(f"Add {text} to COMPUTED.")
    # What remains passes on the code of another error.
    return set()


def codes_in_the_source():
    codes = set()
    for path in REPOSITORY.glob("sandbox/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            for expression in expressions_for_a_code(node, path.relative_to(REPOSITORY)):
                codes |= codes_of(expression)
    return codes


def codes_on_the_page():
    """Those in the first column of each table that is headed "Code"."""
    codes = []
    for table in re.findall(r"(?m)^\| Code \|.*\n((?:\|.*\n)+)", PAGE):
        for row in table.splitlines():
            codes += re.findall(r"`(\w+)`", row.split("|")[1])
    return codes


def test_the_page_lists_each_code_of_the_source_once_and_no_other():
    assert sorted(codes_on_the_page()) == sorted(codes_in_the_source())


@pytest.mark.parametrize(
    ("status", "arguments"),
    [
        (2, ["--no-such-option", "true"]),
        (124, ["--timeout", "0.1", "--", "sleep", "600"]),
        (125, ["--policy", "read-only", "--", "true"]),
        (126, ["--", "/dev/null", "argument"]),
        (127, ["--", "no-such-program", "argument"]),
    ],
)
def test_the_exit_statuses_of_run(status, arguments, workspace):
    require("bubblewrap")
    assert f"\n| {status} |" in PAGE
    assert support.cli("run", *arguments, cwd=workspace).returncode == status
