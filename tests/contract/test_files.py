"""Tools, `workspace` and checkpoints give the same results and errors wherever the files are."""

import io
import os

import anyio.to_thread
import pytest

from sandbox import Sandbox, SandboxError
from tests.checkouts import among
from tests.support import policy_for

pytestmark = pytest.mark.anyio
PREPARE = r"""mkdir -p src/deep out; printf 'one\r\ntwo\r\n' >crlf; printf 'caf\351 cr\350me br\373l\351e\n' >latin
printf '\0\1' >binary; echo out >.gitignore; echo one >out/ignored; seq 5000 >src/deep/long.txt
echo one >"$(printf 'n\377')"
ln -s /etc/passwd outward; ln -s src/deep inward; ln -s loop loop; mkfifo fifo; echo TOKEN=made-up-token >leak"""
CALLS = [
    *(("read_file", {"path": path}) for path in ("crlf", "latin", "binary", "outward", "loop", "fifo", "src", "crl")),
    ("read_file", {"path": "inward/long.txt", "offset": 4000, "limit": 3}),
    ("read_file", {"path": "leak"}),
    ("edit_file", {"path": "crlf", "old_string": "one\ntwo", "new_string": "1\n2"}),
    ("edit_file", {"path": ".gitignore", "old_string": "out", "new_string": "in"}),
    ("edit_file", {"path": "leak", "old_string": "[REDACTED:TOKEN]", "new_string": "x"}),
    ("write_file", {"path": "new/file", "content": "é\n"}),
    ("write_file", {"path": "../escape", "content": ""}),
    ("glob", {"pattern": "*"}),
    ("grep", {"pattern": "one|^499.$", "context": 1}),
    ("grep", {"pattern": "("}),
]
METHODS = [
    *(("read_bytes", path) for path in ("crlf", "outward", "absent", "src", "a\0")),
    ("read_text", "latin"),
    ("resolve", "inward/x"),
    ("read_link", "outward"),
    ("exists", "loop"),
    ("symlink", "link", "/etc"),
    ("mkdir", "crlf"),
    ("move", "new", "src/moved"),
    ("remove", "src"),
    ("write_bytes", "src", b""),
    ("write_bytes", "large", bytes(range(256)) * 20_000),
    ("read_bytes", "large"),
]


def use_workspace(workspace):
    seen = []
    for method, *arguments in METHODS:
        try:
            seen.append(getattr(workspace, method)(*arguments))
        except SandboxError as error:
            seen.append((type(error), error.code, str(error).replace(str(workspace.root), "ROOT")))
    with workspace.open_write("program", mode=0o700) as file:
        file.write(b"content")
    with workspace.open_read("program") as file:
        seen += [file.read(), workspace.stat("program").mode]
    return [*seen, [(each.path, each.kind) for each in workspace.list()]]


async def observe(box):
    assert (await box.run(PREPARE)).exit_code == 0
    before, seen = await box.checkpoint(), []
    for call in CALLS:
        seen.append((await box.call(*call)).model_dump_json().replace(str(box.workspace.root), "ROOT"))
    seen += await anyio.to_thread.run_sync(use_workspace, box.workspace)
    await box.write_patch(patch := io.BytesIO())
    seen += [[(each.path, each.status) for each in await box.changes()], patch.getvalue()]
    await box.rollback(before)
    return [*seen, await box.changes(before), len(await box.checkpoints())]


@among("bubblewrap", "landlock", "docker", "kubernetes")
async def test_the_same_as_in_a_plain_directory(open_box, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "made-up-token")
    secrets = {"TOKEN": {"from_env": "TOKEN"}}
    os.mkdir(tmp_path / "plain")
    async with Sandbox(tmp_path / "plain", policy_for("trusted", secrets=secrets)) as plain:
        expected = await observe(plain)
    async with open_box(secrets=secrets) as box:
        assert await observe(box) == expected
