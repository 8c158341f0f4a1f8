"""Errors that a script tool throws outside its `execute`, and a package that was built without the libraries."""

import functools
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sandbox import Sandbox
from sandbox._tools import launching
from tests import support
from tests.support import on, write_files

pytestmark = pytest.mark.anyio
TOOLS = """
const done = (text) => ({content: [{type: "text", text}]});
let release;
export default () => [
  {name: "late", execute: async () => {
    const timer = setInterval(() => {
      if (!release) return;
      clearInterval(timer);
      setTimeout(release, 10);
      throw new Error("too late");
    }, 5);
    return done("returned");
  }},
  {name: "bystander", execute: () => new Promise((resolve) => (release = () => resolve(done("unharmed"))))},
  {name: "in_a_timer", execute: () => new Promise(() => setTimeout(() => { throw new Error("my own"); }))},
  {name: "in_a_listener", execute: () => new Promise(() => require("node:fs").createReadStream("/absent"))},
];
"""


@pytest.mark.parametrize("runtime", ["node", "bun"])
@on("bubblewrap")
async def test_a_stray_error_is_its_own_tools(workspace, tmp_path, policy_with, runtime, caplog):
    write_files(tmp_path, {"tools/strays.ts": TOOLS})
    async with Sandbox(workspace, policy_with(runtime, max_timeout=20), tool_paths=[tmp_path / "tools"]) as box:
        assert (await box.call("late")).text == "returned"
        assert (await box.call("bystander")).text == "unharmed"
        await support.eventually(lambda: "too late" in caplog.text)
        assert "The tool late threw after its call had ended" in caplog.text
        assert "Error: my own" in (await box.call("in_a_timer")).text
        assert "ENOENT" in (await box.call("in_a_listener")).text


@pytest.fixture
def without_libraries(tmp_path, monkeypatch):
    shutil.copytree(launching._JAVASCRIPT, tmp_path / "javascript", ignore=shutil.ignore_patterns("fetched"))
    monkeypatch.setattr(launching, "_JAVASCRIPT", tmp_path / "javascript")
    write_files(tmp_path, {"tools/strays.ts": TOOLS})


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A registry that serves the files of a folder."""
    (folder := tmp_path / "mirror").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("NPM_CONFIG_REGISTRY", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


@on("bubblewrap")
async def test_first_use_fetches_the_libraries_once(workspace, tmp_path, policy_with, without_libraries, mirror):
    packed = support.RIGS / "npm-packages"
    if not (packed / "zod").exists():
        support.missing("the packages of the script libraries (.ci/rigs/libraries fetches them)")

    async def use():
        async with Sandbox(workspace, policy_with("node"), tool_paths=[tmp_path / "tools"]) as box:
            return (await box.call("late")).text, " ".join(str(each.reason) for each in box.inventory.modules)

    assert "NPM_CONFIG_REGISTRY" in (await use())[1]
    shutil.copytree(packed, mirror, dirs_exist_ok=True)
    (tarball,) = (mirror / "zod/-").iterdir()
    tarball.write_bytes(tarball.read_bytes() + b"\0")
    assert "does not have the expected SHA-512" in (await use())[1]
    shutil.copytree(packed, mirror, dirs_exist_ok=True)
    assert (await use())[0] == "returned"
    tarball.unlink()
    assert (await use())[0] == "returned"
