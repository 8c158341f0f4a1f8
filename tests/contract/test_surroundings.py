"""The person's terminal and locale, as programs inside find them."""

import shutil
import subprocess

import pytest

from tests.support import CONFINED, on, require_program

pytestmark = pytest.mark.anyio
NAME = "xterm-made-up"


@pytest.fixture
def compile_entry(tmp_path, monkeypatch):
    def compile_into(folder):
        require_program("tic")
        (tmp_path / "entry").write_text(f"{NAME}|a terminal that no system knows,\n\tcolors#77, cols#80,\n")
        folder.mkdir(parents=True)
        subprocess.run(["tic", "-o", folder, tmp_path / "entry"], check=True)
        monkeypatch.setenv("TERM", NAME)

    return compile_into


@on(*(name for name in CONFINED if name != "busybox"))
async def test_a_terminal_that_only_the_home_describes(open_box, home, compile_entry):
    compile_entry(home / ".terminfo")
    async with open_box() as box:
        assert (await box.run("tput colors; tput -T xterm colors")).stdout == "77\n8\n"


@on("bubblewrap")
@pytest.mark.parametrize("place", ["elsewhere", "linked from the workspace"])
async def test_a_command_cannot_choose_which_file_is_copied_in(
    open_box, workspace, tmp_path, monkeypatch, compile_entry, place
):
    compile_entry(tmp_path / "entries")
    (workspace / "entries").symlink_to(tmp_path / "entries")
    monkeypatch.setenv("TERMINFO", str((tmp_path if place == "elsewhere" else workspace) / "entries"))
    async with open_box() as box:
        assert (await box.run("tput colors")).stdout == ("77\n" if place == "elsewhere" else "")


@on("docker", "gvisor")
@pytest.mark.parametrize("variable", ["LANG", "LC_ALL"])
async def test_a_locale_that_the_image_lacks(open_box, monkeypatch, variable):
    monkeypatch.delenv("LC_ALL", raising=False)
    monkeypatch.setenv(variable, "en_US.UTF-8")
    async with open_box() as box:
        done = await box.run("word=é; echo ${#word}; locale charmap")
    assert (done.stdout, done.stderr) == ("1\nUTF-8\n", "")


def test_locales_are_found_in_the_archive_too(tmp_path, monkeypatch):
    from sandbox._supervisor import locales

    require_program("localedef")
    (folder := tmp_path / "usr/lib/locale").mkdir(parents=True)
    shutil.copytree("/usr/lib/locale/C.utf8", tmp_path / "de_DE.UTF-8")
    subprocess.run(["localedef", "--prefix", tmp_path, "--add-to-archive", tmp_path / "de_DE.UTF-8"], check=True)
    monkeypatch.setattr(locales, "_FOLDER", bytes(folder))
    hosts = {b"LC_TIME": b"de_DE.UTF-8", b"LANG": b"fr_FR.UTF-8", b"LC_COLLATE": b"C"}
    assert locales.replacements(hosts, {b"LANG": b"de_DE.utf8"}) == {b"LC_TIME": b"de_DE.UTF-8", b"LANG": b"de_DE.utf8"}


@on("docker")
async def test_a_locale_that_was_chosen_or_is_installed_stays(open_box, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C.utf8")
    async with open_box(env={"LANG": "de_DE.UTF-8"}) as box:
        assert (await box.run("echo $LANG $LC_ALL")).stdout == "de_DE.UTF-8 C.utf8\n"
