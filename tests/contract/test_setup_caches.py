"""The person's browsers and hooks, which are shown read-only in a cache of the sandbox's own."""

import shutil

import pytest

from sandbox import SandboxPolicy, SyncSandbox
from tests.support import on, policy_for, write_files

CACHE = {
    "ms-playwright/chromium-1/chrome": "browser\n",
    "ms-playwright/mcp-chrome-profile/Cookies": "private\n",
    "puppeteer/chrome/linux-1/chrome": "browser\n",
    "pre-commit/db.db": "index\n",
    "pre-commit/repo1/hook": "hook\n",
    "pre-commit/patch1-1": "private\n",
}


@pytest.fixture
def run(workspace, backend, home, monkeypatch):
    for name in ("XDG_CACHE_HOME", "PLAYWRIGHT_BROWSERS_PATH", "PUPPETEER_CACHE_DIR", "PRE_COMMIT_HOME"):
        monkeypatch.delenv(name, raising=False)
    write_files(home / ".cache", CACHE)

    def run(command, place="shared"):
        filesystem = SandboxPolicy.preset("agent").filesystem.model_dump(include={"setup", "home"})
        with SyncSandbox(workspace, policy_for(backend, filesystem={**filesystem, "workspace": place})) as box:
            return box.run(f"cd ~/.cache; {command}").stdout.split()

    return run


@on("bubblewrap", "landlock", "docker")
@pytest.mark.parametrize("place", ["shared", "private"])
def test_browsers_are_there_and_others_can_be_added(run, home, place):
    look = f"cat ms-playwright/*/* puppeteer/*/*/* {home}/.cache/*/mcp*/Cookies {home}/.cache/*/patch1-1"
    writes = "echo bad >ms-playwright/chromium-1/chrome; mkdir ms-playwright/chromium-2 && echo added"
    assert run(f"{look}; {writes}", place) == ["browser", "browser", "added"]
    assert {path: (home / ".cache" / path).read_text() for path in CACHE} == CACHE
    shutil.rmtree(home / ".cache/puppeteer/chrome/linux-1")
    assert run("ls puppeteer/chrome; ls ms-playwright | head -1", place) == ["chromium-1"]


@on("bubblewrap")
def test_an_index_keeps_what_commands_add_until_the_hosts_changes(run, home):
    look = f"cd pre-commit; ls; cat {home}/.cache/pre-commit/repo1/hook"
    assert run(f"{look}; echo own >>db.db") == [
        "db.db",
        "repo1",
        "hook",
    ]
    assert run("cat pre-commit/db.db") == ["index", "own"]
    write_files(home / ".cache", {"pre-commit/db.db": "newer"})
    assert run("cat pre-commit/db.db") == ["newer"]


@on("bubblewrap")
def test_a_clone_with_a_credential_stays_out_with_its_index(run, home):
    write_files(home / ".cache", {"pre-commit/repo2/.git/config": "url = https://made-up-token@git.test/x"})
    assert run(f"ls pre-commit; cat {home}/.cache/pre-commit/repo2/.git/config") == ["repo1"]


@on("docker")
def test_a_container_gets_no_hooks_that_were_built_for_the_host(run):
    assert run("ls") == ["ms-playwright", "puppeteer"]
