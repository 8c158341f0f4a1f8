"""Files that the host runs later, and files that nothing may read."""

import os
from pathlib import Path

import pytest

from sandbox import BackendError, PolicyError, Sandbox
from tests.support import CONFINED, MOUNTING, eventually, git, on, policy_file, repository, write_files

pytestmark = pytest.mark.anyio
WITH_GIT = [name for name in CONFINED if name != "busybox"]
MARK = "planted"


def planted(workspace):
    """Where the mark can be found, links included."""
    paths = [Path(top, name) for top, folders, files in os.walk(workspace) for name in folders + files]
    found = [path for path in paths if path.is_file() and not path.is_symlink() and MARK.encode() in path.read_bytes()]
    return sorted(str(path.relative_to(workspace)) for path in found)


def set_aside():
    return [path.read_text() for path in Path(os.environ["SANDBOX_STATE_DIR"]).glob("set-aside/**/*") if path.is_file()]


async def test_protected_files_stay_as_they_were(backend, workspace):
    repository(workspace)
    existing = {".git/modules/lib/config": "", ".git/modules/lib/HEAD": "", "lib/.git": "gitdir: ../.git/modules/lib\n"}
    write_files(workspace, {**existing, ".claude/settings.json": "{}", "tools/mine.txt": ""})
    policy = policy_file(workspace, backend)
    config = (workspace / ".git/config").read_bytes()
    paths = [
        *(".git/hooks/pre-commit", ".git/config", ".git/commondir", ".git/modules/lib/config", "lib/.git", "HEAD"),
        *(".GIT/config", ".claude/settings.json", ".vscode/tasks.json", ".codex/tools/a.py", "tools/a.py", policy.name),
    ]
    async with Sandbox(workspace, policy, tool_paths=[workspace / "tools"]) as box:
        for path in paths:
            assert (await box.call("write_file", {"path": path, "content": MARK})).details["error"] == "protected"
        script = f"for p in {' '.join(paths)} ordinary; do mkdir -p $(dirname $p); echo {MARK} >>$p; done"
        result = await box.call("bash", {"command": script})
        if backend == "trusted":
            assert planted(workspace) == sorted([*paths, "ordinary"])
            return
        assert planted(workspace) == ["ordinary"]
        assert (workspace / ".git/config").read_bytes() == config
        assert "filesystem.unprotect" in result.text
        assert f"{MARK}\n" in set_aside()
        assert box.enforcement.protection == ("prevented" if backend in MOUNTING else "restored")


@on(*CONFINED)
@pytest.mark.parametrize(
    "script",
    [
        f"mv .git old && cp -r old .git && echo {MARK} >.git/hooks/post-checkout",
        f"mkdir x && echo {MARK} >x/post-checkout; rm -rf .git/hooks && ln -s ../x .git/hooks",
        f"mkdir x && echo {MARK} >x/tasks.json && ln -s x .vscode",
        f"echo {MARK} >.git/hooks/post-checkout; echo {MARK} >.git/commondir; chmod 100 .git/hooks .git",
        f"ln .git/config alias && echo {MARK} >>alias",
        f"cp -p .git/config old; sed s/bare/{MARK}/ old >new; cat new >.git/config; touch -r old .git/config",
    ],
    ids=["parent", "link", "linked-parent", "closed", "hard-link", "mtime"],
)
async def test_ways_around_protection(open_box, workspace, script):
    repository(workspace)
    async with open_box() as box:
        await box.run(script)
        (workspace / ".git").chmod(0o755)
        for path in (".git/hooks/post-checkout", ".git/commondir", ".vscode/tasks.json"):
            assert not (workspace / path).exists()
        assert MARK not in (workspace / ".git/config").read_text()


@on(*CONFINED)
async def test_what_protected_files_refer_to_is_protected(open_box, workspace):
    repository(workspace)
    write_files(workspace, {"scripts/check": "", "hooks-dir/x": "", "team.gitconfig": ""})
    (workspace / ".git/hooks/pre-push").symlink_to("../../scripts/check")
    git(workspace, "config", "core.hooksPath", "hooks-dir")
    git(workspace, "config", "include.path", "../team.gitconfig")
    async with open_box() as box:
        assert (await box.call("write_file", {"path": "scripts/check", "content": MARK})).is_error
        await box.run(
            f"for p in scripts/check hooks-dir/pre-commit team.gitconfig scripts/other; do echo {MARK} >$p; done"
        )
        assert planted(workspace) == ["scripts/other"]


@on(*CONFINED)
async def test_operator_patterns_and_unprotect(open_box, workspace):
    write_files(workspace, {"a/b/old.lock": "kept", ".envrc": ""})
    async with open_box(filesystem={"protected": ["*.lock"], "unprotect": [".envrc"]}) as box:
        await box.run(f"mkdir -p c/d; for p in a/b/old.lock a/b/new.lock c/d/new.lock .envrc; do echo {MARK} >$p; done")
        assert planted(workspace) == [".envrc"]
        assert (workspace / "a/b/old.lock").read_text() == "kept"


@on(*CONFINED)
async def test_a_background_process_is_caught_at_closing_and_no_placeholder_is_left(open_box, workspace):
    async with open_box() as box:
        await box.run(f"(until [ -e go ]; do sleep 0.02; done; echo {MARK} >.envrc; touch done) &")
        assert list(workspace.iterdir()) == []
        (workspace / "go").touch()
        await eventually((workspace / "done").exists)
    assert planted(workspace) == []
    assert ".envrc" in box.notices[0]


@on(*CONFINED)
async def test_the_operators_own_changes_stay(open_box, workspace):
    repository(workspace)
    async with open_box() as box:
        await box.run("true")
        for name in ("One", "Two"):  # twice, after which the file may have its first inode number again
            git(workspace, "config", "user.name", name)
        write_files(workspace, {".envrc": "mine", "nested/.git/hooks/pre-commit": "mine"})
        done = await box.run(f"for p in .git/config .envrc nested/.git/hooks/pre-commit; do echo {MARK} >>$p; done")
        assert any("afresh" in notice for notice in done.notices) == (box.enforcement.protection == "prevented")
    assert planted(workspace) == []
    assert git(workspace, "config", "--local", "user.name") == "Two\n"
    assert (workspace / ".envrc").read_text() == (workspace / "nested/.git/hooks/pre-commit").read_text() == "mine"


@on(*WITH_GIT)
async def test_everyday_git_works(open_box, workspace):
    repository(workspace)
    script = """set -e; echo two >>tracked.txt; git stash -q; git stash pop -q; git checkout -qb topic
        echo new >new.txt; git add -A; git commit -qm second; git checkout -q main; git merge -q topic
        git status --short; git log --oneline topic"""
    async with open_box() as box:
        done = await box.run(script)
        assert (done.exit_code, len(done.stdout.splitlines()), done.notices) == (0, 2, ()), done.stderr
        assert not (await box.run("git commit --allow-empty", timeout=30)).timed_out


@on(*WITH_GIT)
async def test_a_new_repository_is_judged_by_its_keys(box, workspace):
    script = (
        "git init -q && git config user.name Me && git remote add origin https://example.com/a.git && git init -q sub"
    )
    done = await box.run(script + " && git commit -q --allow-empty -m first")
    assert (done.exit_code, done.notices) == (0, ())
    done = await box.run(f"git config core.fsmonitor {MARK}; git -C sub config alias.st '!{MARK}'")
    assert (planted(workspace), len(done.notices)) == ([], 2)
    assert git(workspace, "config", "--local", "user.name") == "Me\n"


@on(*WITH_GIT)
async def test_a_linked_worktree_says_what_to_grant(open_box, workspace, tmp_path):
    main = repository(tmp_path / "main")
    git(main, "worktree", "add", "-q", workspace)
    async with open_box() as box:
        result = await box.call("bash", {"command": "git status"})
        assert f"'{main}/.git' to filesystem.writable" in result.text
    async with open_box(filesystem={"writable": [main / ".git"]}) as box:
        assert (await box.run("git commit -q --allow-empty -m second")).exit_code == 0
        await box.run(f"echo {MARK} >{main}/.git/hooks/pre-commit; echo gitdir: /{MARK} >.git")
    assert planted(main) == planted(workspace) == []


@on(*CONFINED)
async def test_a_link_in_a_protected_place_does_not_widen_the_mounts(open_box, workspace, tmp_path):
    write_files(tmp_path, {"outside/secret": "made-up"})
    (workspace / ".husky").symlink_to(tmp_path / "outside")
    async with open_box() as box:
        assert (await box.run(f"cat .husky/secret {tmp_path}/outside/secret; rm .husky; mkdir .husky")).stdout == ""
    assert (workspace / ".husky").is_symlink()


@on(*MOUNTING)
async def test_hidden_files_cannot_be_read_by_any_name(open_box, workspace):
    write_files(workspace, {"app/.env": MARK, "secrets/key": MARK, "real.txt": MARK, "shown": "shown"})
    (workspace / ".env").symlink_to("real.txt")
    (workspace / "soft").symlink_to("app/.env")
    os.link(workspace / "secrets/key", workspace / "hard")
    names = ["app/.env", "secrets/key", ".env", "real.txt", "soft", "hard"]
    attempt = f"mv app a; mv secrets s; ln app/.env l; cat shown {' '.join(names)} a/.env s/key l"
    async with open_box(filesystem={"hidden": [".env", "secrets/"]}) as box:
        assert (await box.run(attempt)).stdout == "shown"
        for name in names:
            assert (await box.call("read_file", {"path": name})).details["error"] == "hidden"
        assert (await box.call("grep", {"pattern": MARK})).details["matches"] == []
        assert (await box.call("glob", {"pattern": "*"})).details["matches"] == ["shown"]
    async with Sandbox(workspace, "trusted") as box:
        assert (await box.run(f"cat {' '.join(names)}")).stdout == MARK * len(names)


@on(*MOUNTING)
async def test_replacing_a_hidden_file_on_the_host_restarts_the_sandbox(open_box, workspace):
    write_files(workspace, {".env": "old", "deep/er/file": ""})

    def replace(update):
        (workspace / "new").write_text(MARK)
        (workspace / "new").replace(workspace / ".env")

    async with open_box(filesystem={"hidden": [".env"]}) as box:
        with pytest.raises(BackendError, match=r"host replaced '\.env'"):
            await box.run("echo started; sleep 100", on_update=replace)
        assert (await box.run("cat .env")).stdout == ""
        write_files(workspace, {"deep/er/.env": MARK})
        assert (await box.run("cat deep/er/.env; echo own >deep/.env")).stdout == ""
        assert (await box.run("cat deep/.env")).stdout == "own\n"
        write_files(workspace, {"deep/.env": MARK})
        assert (await box.run("cat deep/.env")).stdout == ""


@on(*(name for name in MOUNTING if name != "busybox"))
async def test_a_hidden_file_that_git_tracks(open_box, workspace):
    write_files(workspace, {"tracked.pem": "public"})
    write_files(repository(workspace), {"untracked.pem": MARK})
    with pytest.raises(PolicyError, match="git rm --cached"):
        async with open_box(filesystem={"hidden": ["*.pem"]}):
            pass
    async with open_box(filesystem={"hidden_if_untracked": ["*.pem"]}) as box:
        done = await box.run("cat *.pem; touch new && git add -A && git commit -qm second")
    assert (done.stdout, done.exit_code, done.notices) == (
        "public",
        0,
        ("'tracked.pem' is not hidden, because git tracks it.",),
    )
    assert git(workspace, "ls-files").split() == ["new", "tracked.pem", "tracked.txt"]


@on("bubblewrap", "landlock")
@pytest.mark.parametrize("place", ["a/" * 300, ".git/objects/aa/", "node_modules/x/"], ids=["deep", "objects", "build"])
async def test_a_repository_cannot_be_tucked_away(open_box, workspace, place):
    """The host's `git status` obeys the configuration of any directory that the index calls a submodule."""
    repository(workspace)
    async with open_box() as box:
        await box.run(f"mkdir -p {place}.git; echo {MARK} >{place}.git/config; touch ran")
    assert ((workspace / "ran").exists(), (workspace / place / ".git/config").exists()) == (True, False)


@on("bubblewrap")
async def test_a_hidden_name_does_not_shield_a_protected_one(open_box, workspace):
    async with open_box(filesystem={"hidden": [".envrc", "secrets/"]}) as box:
        await box.run(f"mkdir -p secrets/.git; for p in .envrc secrets/.git/config secrets/a; do echo {MARK} >$p; done")
        assert planted(workspace) == ["secrets/a"]
