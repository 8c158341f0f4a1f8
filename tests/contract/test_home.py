"""The home that commands get: what lasts in it, and what of the user's own shows there."""

import json

import pytest

from sandbox import Sandbox, SandboxPolicy
from sandbox._backends import homes
from tests import support
from tests.support import on, policy_for, write_files

pytestmark = pytest.mark.anyio
KEEPING = ("bubblewrap", "landlock", "docker")
KEPT = {"home": "persistent"}
SECRET = "made-up-token"
USERS_FILES = {
    ".gitconfig": f"[user]\nname = A Person\nemail = a@example.com\n[http]\nextraHeader = {SECRET}\n",
    ".npmrc": f"registry=https://me:{SECRET}@npm.test/all/\n_authToken={SECRET}\n@us:registry = https://us.test/\n",
    ".config/pip/pip.conf": f"[global]\nindex-url = https://me:{SECRET}@pip.test/simple?token={SECRET}\n",
    ".config/uv/uv.toml": f'[[index]]\nurl = "https://{SECRET}@uv.test/simple"\n'
    f'default = true\npublish-url = "{SECRET}"\n',
    ".cargo/config.toml": f'[registries.us]\nindex = "sparse+https://cargo.test/"\ntoken = "{SECRET}"\n',
    ".config/go/env": f"GOPROXY=https://me:{SECRET}@go.test,direct\nGOAUTH={SECRET}\n",
    ".m2/settings.xml": f'<settings xmlns="urn:x"><servers><server><password>{SECRET}</password></server></servers>'
    "<mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>https://maven.test/</url></mirror></mirrors></settings>",
}


@pytest.fixture(autouse=True)
def _no_registry_variables(monkeypatch):
    for name in (
        "PIP_INDEX_URL",
        "PIP_CONFIG_FILE",
        "NPM_CONFIG_REGISTRY",
        "npm_config_registry",
        "CARGO_HOME",
        "GOPROXY",
    ):
        monkeypatch.delenv(name, raising=False)


async def output(box, command):
    async with box:
        done = await box.run(command)
    return done.stdout + done.stderr


@on(*KEEPING)
async def test_a_persistent_home_lasts_and_belongs_to_one_workspace(open_box, backend, tmp_path):
    assert await output(open_box(filesystem=KEPT), "echo kept >~/note; git config --global alias.s status") == ""
    assert await output(open_box(filesystem=KEPT), "cat ~/note; git config alias.s") == "kept\nstatus\n"
    assert await output(open_box(), "cat ~/note 2>&-") == ""
    (other := tmp_path / "other").mkdir()
    (first,) = homes.list_homes()
    assert (
        await output(Sandbox(other, policy_for(backend, filesystem=KEPT)), f"cat ~/note {first.path}/note 2>&-") == ""
    )


@on(*KEEPING)
async def test_a_link_left_in_the_home_leads_the_next_start_nowhere(open_box, tmp_path):
    write_files(tmp_path, {"canary": "whole", "folder/settings": "whole"})
    filesystem = {**KEPT, "home_files": {"tool/settings": "ours"}}
    await output(
        open_box(filesystem=filesystem),
        f"cd; rm -r tool; ln -s {tmp_path}/folder tool; ln -sf {tmp_path}/canary .gitconfig",
    )
    assert await output(open_box(filesystem={**KEPT, "home_files": {"tool/settings": "new"}}), "echo ran") == "ran\n"
    assert (tmp_path / "canary").read_text() == (tmp_path / "folder/settings").read_text() == "whole"


@on("landlock")
async def test_a_remote_in_the_home_is_not_adopted(open_box, workspace):
    support.repository(workspace)
    await output(open_box(filesystem=KEPT), "git init -q --bare ~/trap; git remote add trap ~/trap")
    assert "/trap" not in support.git(workspace, "remote", "-v")


@on("bubblewrap")
async def test_provided_files_follow_the_policy_until_a_command_changes_them(open_box):
    for files, command, shown in (
        ({"a": "1", "b": "1", "c": "1"}, "printf own >b; cat a b c", "1own1"),
        ({"a": "2", "b": "2"}, "cat a b c 2>&-", "2own"),
    ):
        assert await output(open_box(filesystem={**KEPT, "home_files": files}), f"cd; {command}") == shown


@on(*KEEPING)
@pytest.mark.parametrize("kind", ["temporary", "persistent"])
async def test_grants_under_the_users_home_appear_under_the_sandboxs(open_box, home, kind):
    write_files(home, {".npm/cached": "one\n", ".config/tool/settings": "two\n", ".config/other": "three\n"})
    filesystem = {"home": kind, "writable": ["~/.npm"], "readable": ["~/.config/tool"]}
    command = "cd; echo new >.npm/new; cat .npm/cached .config/tool/settings .config/other 2>&-"
    assert await output(open_box(filesystem=filesystem), command) == "one\ntwo\n"
    assert (home / ".npm/new").exists()


@on(*KEEPING)
async def test_the_users_identity_and_registries_pass_without_credentials(open_box, home):
    write_files(home, USERS_FILES)
    show = f"git config user.name; cd; cat {' '.join(USERS_FILES)}; env"
    shown = await output(open_box(inherit_settings=True), show)
    assert shown.startswith("A Person\n") and SECRET not in shown
    for tool in ("npm", "us", "pip", "uv", "cargo", "go", "maven"):
        assert f"https://{tool}.test" in shown
    assert ".test" not in await output(open_box(), show)


@pytest.mark.parametrize(
    "saved",
    [lambda text: text.encode(), lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")],
    ids=["plain", "BOM and CRLF"],
)
async def test_npm_and_pip_use_the_mirror(workspace, home, saved):
    support.require("bubblewrap")
    support.require_program("npm")
    write_files(home, {name: saved(text) for name, text in USERS_FILES.items()})
    shown = await output(Sandbox(workspace, "dev"), "npm config get registry; grep index-url ~/.config/pip/pip.conf")
    assert shown.startswith("https://npm.test/all/\nindex-url = https://pip.test/simple\n")


@on("bubblewrap")
async def test_a_broken_settings_file_is_named(open_box, home):
    write_files(home, {".cargo/config.toml": f"token = {SECRET}"})
    async with open_box(inherit_settings=True) as box:
        (notice,) = (await box.run("true")).notices
    assert ".cargo/config.toml is not valid" in notice and SECRET not in notice


@on("bubblewrap")
async def test_the_command_line_shows_and_clears_homes(open_box, workspace):
    async with open_box(filesystem=KEPT) as box:
        await box.run("mkdir ~/cache; head -c 3000000 /dev/urandom >~/cache/file; chmod 500 ~/cache")
        assert "in use" in support.cli("home", "clear", "-w", workspace).stderr
    (listed,) = json.loads(support.cli("home", "list", "--json").stdout)
    assert listed["workspace"] == str(workspace) and 3_000_000 < listed["bytes"] < 4_000_000
    workspace.rmdir()
    assert "(gone)" in support.cli("home", "list").stdout
    assert "Cleared" in support.cli("home", "clear", "--all").stdout
    assert homes.list_homes() == []


def test_an_unconfined_policy_has_no_home_of_its_own():
    with pytest.raises(ValueError, match="your own home"):
        SandboxPolicy(extends="trusted", filesystem=KEPT)
