"""Programs behave as on the host, or the result says why not."""

import hashlib
import os

import pytest

from sandbox import Sandbox, SandboxPolicy
from sandbox._backends.local import bubblewrap, etc, landlock
from tests import support
from tests.support import on, require_program, write_files

pytestmark = pytest.mark.anyio
LOCAL = ("bubblewrap", "landlock")
READS_ITS_DATA = '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/data"\n'


@pytest.fixture
def programs(home, monkeypatch):
    (folder := home / ".local/bin").mkdir(parents=True)
    monkeypatch.setenv("PATH", f"{folder}:/usr/bin:/bin")
    return folder


def install(folder):
    write_files(folder, {"tool": READS_ITS_DATA, "data": "42\n"})
    (folder / "tool").chmod(0o755)
    return folder / "tool"


@on(*LOCAL)
@pytest.mark.parametrize("place", [".local/share/tool/1.0", "global/node_modules/tool"])
@pytest.mark.parametrize("kind", ["link", "shim"])
async def test_a_link_or_a_shim_into_an_installation_runs(open_box, home, programs, place, kind):
    tool = install(home / place)
    write_files(home, {".local/share/keyrings/login": "canary"})
    if kind == "link":
        (programs / "tool").symlink_to(tool)
    else:
        (programs / "tool").write_text(f'#!/bin/sh\nexec "{tool}" "$@"\n')
        (programs / "tool").chmod(0o755)
    async with open_box() as box:
        assert (await box.run(f"tool; cat {home}/.local/share/keyrings/login")).stdout == "42\n"


@on(*LOCAL)
async def test_what_lies_beside_a_users_own_script_stays_closed(open_box, home, programs):
    (programs / "tool").symlink_to(install(home / "dotfiles"))
    async with open_box() as box:
        done = await box.run("tool")
    assert done.stdout == "" and "dotfiles/data" in done.stderr


@on(*LOCAL)
async def test_a_program_that_is_out_of_sight_gets_a_hint(open_box, home, programs):
    async with open_box() as box:
        await box.run("true")
        (programs / "tool").symlink_to(install(home / "elsewhere"))
        assert (
            f"--readable with its installation, such as {home}/elsewhere"
            in (await box.call("bash", {"command": "tool"})).text
        )
        assert "The host has" not in (await box.call("bash", {"command": "no-such-tool"})).text


@on(*LOCAL, "docker", "busybox")
async def test_the_hosts_time_zone(open_box, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Kolkata")
    async with open_box() as box:
        assert (await box.run("date +%z")).stdout == "+0530\n"


@on("bubblewrap")
async def test_chromium_shows_a_local_page(box, workspace):
    require_program("chromium")
    (workspace / "page.html").write_text("<script>document.write(6 * 7)</script>")
    # Its own sandbox needs a user namespace, and without this flag it says so.
    done = await box.run("chromium --headless --no-sandbox --disable-gpu --dump-dom page.html")
    assert "<body>42" in done.stdout.replace("</script>", "").replace("<head>", ""), done
    assert "--no-sandbox" in (await box.call("bash", {"command": "chromium --headless --dump-dom page.html"})).text


@on("bubblewrap")
async def test_of_etc_only_what_is_as_its_package_shipped_it_is_shown(open_box, tmp_path, monkeypatch):
    def digest(path):
        with open(path, "rb") as file:
            return hashlib.md5(file.read()).hexdigest()

    lines = [f" /etc/issue {digest('/etc/issue')}", f" /etc/issue.net {'0' * 32}"]  # the second counts as edited
    lines += [f" /etc/shadow {digest('/etc/shadow')}"] if os.geteuid() == 0 else []
    (tmp_path / "status").write_text("\n".join(["Conffiles:", *lines, ""]))
    monkeypatch.setattr(etc, "PACKAGES", str(tmp_path / "status"))
    async with open_box() as box:
        done = await box.run("cd /etc; ls issue issue.net shadow fstab; echo x >>issue")
    assert done.stdout == "issue\n" and "Read-only" in done.stderr


@on(*LOCAL, "docker")
async def test_a_commit_that_would_be_signed_gets_a_hint_that_works(open_box, workspace):
    support.repository(workspace)
    async with open_box() as box:
        result = await box.call("bash", {"command": "git -c commit.gpgsign=true commit --allow-empty -m x"})
        assert "git -c commit.gpgsign=false commit" in result.text
        assert (await box.run("git -c commit.gpgsign=false commit --allow-empty -m x")).exit_code == 0


@on("trusted", *LOCAL, "busybox")
async def test_pgrep_does_not_match_its_own_shell(box):
    seconds = f"0.3{support.unique_seconds()}"
    await box.start(["sleep", seconds])
    done = await box.run(f"while pgrep -f {seconds} >/dev/null; do sleep 0.1; done; env; exit 3", timeout=30)
    assert done.exit_code == 3 and seconds not in done.stdout


@on("landlock")
async def test_under_landlock_a_sandboxs_own_unix_sockets_work(box):
    if landlock.abi() < 9:
        pytest.skip("it needs Landlock's ABI 9")
    script = "import multiprocessing as m; manager = m.Manager(); print(manager.list([42])[0])"
    assert (await box.run(["python3", "-c", script])).stdout == "42\n"


@on(*LOCAL)
async def test_javas_temporary_files_and_home(box, workspace):
    require_program("java")
    (workspace / "T.java").write_text(
        """class T { public static void main(String[] words) throws Exception {
        java.io.File.createTempFile("one", "");
        System.out.print(System.getProperty("user.home").equals(System.getenv("HOME")));
    } }"""
    )
    assert (await box.run("java T.java")).stdout == "true"


@on("landlock")
async def test_landlock_says_at_first_use_what_will_not_work(backend, workspace, monkeypatch):
    monkeypatch.setattr(bubblewrap, "obstacle", lambda: "bwrap is not installed")
    async with Sandbox(workspace, SandboxPolicy()) as box:
        (notice,) = (await box.run("true")).notices
        assert (await box.run("true")).notices == ()
    assert all(word in notice for word in ("loopback", "tmpfile()", "multiprocessing", "apt install bubblewrap"))
    assert any("tmpfile()" in gap for gap in box.enforcement.not_enforced)
