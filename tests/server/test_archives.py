import gzip
import io
import os
import tarfile

import pytest

from sandbox import open_workspace
from sandbox._server import archives
from sandbox._server.problems import Refusal
from sandbox._server.settings import Limits
from tests import support
from tests.server.serving import archive, create, member, refusal, run

_GOOD = ("good", b"1" * 600)


def _link(name, target):
    return member(name, tarfile.SYMTYPE, linkname=target)


def _names(client, path, directory="."):
    with tarfile.open(fileobj=io.BytesIO(client.get(f"{path}/archive", params={"path": directory}).content)) as packed:
        return packed.getnames()


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_an_archive_comes_back_as_it_went_in(client, path, mode):
    entries = [member("./", tarfile.DIRTYPE), ("./d/é", b"text"), member("run", mode=0o4755, mtime=1000)]
    entries += [_link("d/link", "../run"), member("copy", tarfile.LNKTYPE, linkname="./d/é")]
    for _ in range(2):
        assert client.put(f"{path}/archive", content=archive(*entries, mode=mode)).json()["entries"] == 5
    run(client, path, "mkfifo pipe")
    with tarfile.open(fileobj=io.BytesIO(client.get(f"{path}/archive").content)) as packed:
        assert packed.getnames() == ["copy", "d", "d/link", "d/é", "run"]
        assert packed.extractfile("copy").read() == packed.extractfile("d/é").read() == b"text"
        assert (packed.getmember("d/link").linkname, packed.getmember("run").mtime) == ("../run", 1000)
    assert run(client, path, "stat -c %a run")["stdout"] == "755\n"
    assert _names(client, path, "d") == ["link", "é"]


_INVALID, _LARGE = (400, "invalid_archive"), (413, "too_large")
_HEADER_OF_8_GB = member("x", tarfile.GNUTYPE_LONGNAME, size=8 * 10**9).tobuf(tarfile.GNU_FORMAT)
_REPEATS = [member(f"again{number}", tarfile.LNKTYPE, linkname="a") for number in range(9)]
_REFUSED = {
    "outward path": (archive(_GOOD, ("../escaped", b"1")), _INVALID),
    "absolute path": (archive(_GOOD, ("/nonexistent/escaped", b"1")), _INVALID),
    "outward link": (archive(_GOOD, _link("out", ".."), ("out/escaped", b"1")), _INVALID),
    "absolute link": (archive(_GOOD, _link("out", "/nonexistent"), ("out/a/b", b"1")), _INVALID),
    "outward hard link": (archive(_GOOD, member("out", tarfile.LNKTYPE, linkname="../../log")), _INVALID),
    "device": (archive(_GOOD, member("null", tarfile.CHRTYPE)), _INVALID),
    "no archive": (b"plain text", _INVALID),
    "cut in a file": (archive(_GOOD)[:800], _INVALID),
    "cut between files": (archive(_GOOD, ("b", b""))[:1536], _INVALID),
    "cut gzip": (archive(_GOOD, mode="w:gz")[:-6], _INVALID),
    "huge header": (gzip.compress(_HEADER_OF_8_GB + bytes(1 << 20)), _INVALID),
    "huge file": (archive(_GOOD, ("zeros", bytes(9 << 20)), mode="w:gz"), _LARGE),
    "huge by hard links": (archive(("a", bytes(1 << 20)), *_REPEATS), _LARGE),
    "deep entries": (archive(*((f"{number}/" + "d/" * 200 + "f", b"") for number in range(150)), mode="w:gz"), _LARGE),
    "deep directories": (archive(*(member(f"{n}/" + "d/" * 150, tarfile.DIRTYPE) for n in range(2))), _LARGE),
    "long path": (archive(_GOOD, ("x" * 5000, b"")), _INVALID),
    "too many": (archive(*((f"{number}", b"") for number in range(201))), _LARGE),
}


@pytest.mark.parametrize("case", _REFUSED)
def test_a_bad_archive_is_refused_before_anything_is_written(server, client, path, case):
    content, expected = _REFUSED[case]
    assert refusal(client.put(f"{path}/archive", content=content)) == expected
    assert _names(client, path) == []
    assert not (server.workspaces / "escaped").exists()


def test_a_directory_counts_once_however_often_it_is_implied(client, path):
    files = [("d/" * 50 + str(number), b"") for number in range(150)]
    assert client.put(f"{path}/archive", content=archive(*files, member("d", tarfile.DIRTYPE))).json()["entries"] == 151


def test_links_cannot_multiply_an_archives_directories(server, client, path):
    links = [_link(f"link{number}", f"{number}/" + "d/" * 200) for number in range(20)]
    content = archive(*links, *((f"{link.name}/file", b"") for link in links))
    assert refusal(client.put(f"{path}/archive", content=content)) == _LARGE
    assert len(list((server.workspaces / path.rpartition("/")[2]).rglob("d"))) == 200


def test_links_that_lead_out_only_together_are_refused(server, client, path):
    content = archive(_link("here", "."), _link("out", "here/.."), ("out/escaped", b"1"))
    assert refusal(client.put(f"{path}/archive", content=content)) == (403, "outside_workspace")
    assert not (server.workspaces / "escaped").exists()


def test_a_link_that_a_command_made_leads_no_transfer_out(client, path, tmp_path):
    (tmp_path / "canary").write_text("outside")
    assert run(client, path, f"ln -s {tmp_path} out && cat out/canary")["stdout"] == "outside"
    for response in (
        client.get(f"{path}/files/out/canary"),
        client.get(f"{path}/files/{tmp_path}/canary"),
        client.put(f"{path}/files/out/canary", content=b"changed"),
        client.delete(f"{path}/files/out/canary"),
        client.get(f"{path}/archive", params={"path": "out"}),
        client.put(f"{path}/archive", content=archive(("out/canary", b"changed"))),
        client.put(f"{path}/archive", params={"path": str(tmp_path)}, content=archive(("canary", b"changed"))),
    ):
        assert refusal(response) == (403, "outside_workspace")
    assert _names(client, path) == ["out"]
    assert (tmp_path / "canary").read_text() == "outside"


def test_a_huge_sparse_file_is_not_sent(client, path):
    run(client, path, "truncate -s 1T sparse")
    assert refusal(client.get(f"{path}/files/sparse")) == refusal(client.get(f"{path}/archive")) == _LARGE


def test_only_the_first_upload_may_hold_protected_and_hidden_files(client, tmp_path):
    support.write_files(support.repository(tmp_path / "project"), {".env": "secret", ".envrc": "first"})
    with tarfile.open(fileobj=(project := io.BytesIO()), mode="w") as packed:
        packed.add(tmp_path / "project", ".")
    path = create(client, policy="untrusted")
    assert client.get(f"{path}/tools").is_success
    assert client.put(f"{path}/archive", content=project.getvalue()).json()["checkpoint"]
    assert refusal(client.put(f"{path}/archive", content=archive(_GOOD, (".envrc", b"second")))) == (403, "protected")
    assert run(client, path, "git log --format=%s; echo x > .envrc; cat .env .envrc good")["stdout"] == "first\nfirst"
    assert refusal(client.get(f"{path}/files/.env")) == (403, "hidden")
    assert ".env" not in _names(client, path)


def _packed_while(change, workspace, monkeypatch, limits):
    """The change comes between the listing and the reading."""
    listed = archives._listed

    def list_and_change(*arguments):
        found = listed(*arguments)
        change()
        return found

    monkeypatch.setattr(archives, "_listed", list_and_change)
    monkeypatch.setattr(archives, "check_cancelled", lambda: None)
    output = io.BytesIO()
    with open_workspace(workspace) as files:
        archives.pack(files, ".", output, limits)
    with tarfile.open(fileobj=io.BytesIO(output.getvalue())) as packed:
        return {each.name: packed.extractfile(each).read() for each in packed}


def test_a_download_has_whole_files_and_leaves_out_those_that_have_gone(workspace, monkeypatch):
    support.write_files(workspace, {"gone": "1", "replaced": "2"})
    (workspace / "link").symlink_to("gone")

    def change():
        for name in ("gone", "link", "replaced"):
            (workspace / name).unlink()
        (workspace / "replaced").write_text("a longer text")

    assert _packed_while(change, workspace, monkeypatch, Limits()) == {"replaced": b"a longer text"}


def test_a_file_that_grows_during_a_download_stays_within_the_limit(workspace, monkeypatch):
    support.write_files(workspace, {"file": "1"})
    with pytest.raises(Refusal, match="size of the files"):
        _packed_while(
            lambda: os.truncate(workspace / "file", 2 << 20), workspace, monkeypatch, Limits(workspace="1MiB")
        )
