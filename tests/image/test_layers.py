"""What becomes of an image's layers, sound or not."""

import os
import shutil
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import BackendError, PolicyError, SyncSandbox, manage
from sandbox._backends.image import pulling, store
from sandbox._base.places import state_root
from tests.image.building import busybox as busybox_layer
from tests.image.building import default, digest, directory, entry, file, image, layer, link, machine, stored
from tests.support import SAMPLES, cli


def output_of(name, command):
    with SyncSandbox(None, machine(name)) as box:
        done = box.run(command)
        return done.stdout + done.stderr


def assert_refused(name, reason):
    with pytest.raises(BackendError, match=reason) as refusal:
        output_of(name, "true")
    assert refusal.value.code == "image_unavailable"
    manage.prune()
    assert stored("work") == stored("records") == stored("layers") == []


def test_later_layers_replace_and_delete(tmp_path):
    names = ("gone", "kept", "changed", "emptied/old", "remade/old", "now-a-file/old", "now-a-folder", "merged/old")
    first = layer(*(file(f"a/{name}", "old\n") for name in names))
    second = layer(
        file("a/.wh.gone"),
        file("a/changed", "first\n"),
        file("a/changed", "new\n"),
        entry("a/twin", tarfile.LNKTYPE, linkname="./a/changed"),
        file("a/emptied/new"),
        file("a/emptied/.wh..wh..opq"),
        file("a/.wh.remade"),
        directory("a/remade"),
        file("a/now-a-file"),
        directory("a/now-a-folder"),
        # Only a whiteout may hide anything, and no device is made.
        directory("a/merged", pax_headers={"SCHILY.xattr.user.overlay.opaque": "y"}),
        entry("a/kept", tarfile.CHRTYPE),
        entry("a/disk", tarfile.BLKTYPE, devmajor=8),
    )
    name = image(tmp_path / "image", layer(), first, layer(), second)
    assert output_of(name, "cd /a; find . -mindepth 1 | sort | xargs; cat twin; stat -c %h twin").splitlines() == [
        "./changed ./emptied ./emptied/new ./kept ./merged ./merged/old ./now-a-file ./now-a-folder ./remade ./twin",
        "new",
        "2",
    ]


def test_links_in_a_layer_stay_in_it(tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir(0o777)
    (outside / "canary").write_text("the host's")
    entries = (
        directory(str(outside)),
        link("absolute", outside),
        link("relative", "../" * 30 + str(outside)),
        link("last", outside / "canary"),
        file("absolute/one", "1"),
        file("relative/two", "2"),
        file("absolute/.wh.canary"),
        file("last", "replaced"),
    )
    assert output_of(image(tmp_path / "image", layer(*entries)), f"cd {outside}; cat one two") == "12"
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"canary": "the host's"}


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (layer(file("a/../../escape")), "leads out of the layer"),
        (layer(entry("hosts", tarfile.LNKTYPE, linkname="/etc/hosts")), "No such file"),
        (layer(file(".wh...")), "names no file"),
        (layer(link(".", "/etc")), "root is not a directory"),
        (layer(file("cut", "x" * 5000))[:2000], "not a sound tar archive"),
        (b"no archive" * 100, "not a sound tar archive"),
    ],
    ids=["dots", "hard link", "whiteout", "root", "cut short", "no tar"],
)
def test_an_unsound_layer_is_refused(tmp_path, content, reason):
    assert_refused(image(tmp_path / "image", content, base=False), reason)


def test_a_layer_cannot_pass_for_another(tmp_path):
    claim = {"rootfs": {"type": "layers", "diff_ids": [digest(busybox_layer())]}}
    assert_refused(image(tmp_path / "image", layer(file("bin/sh")), base=False, description=claim), "has the digest")


def test_a_blob_that_was_changed_is_refused(tmp_path):
    name = image(tmp_path / "image", layer(file("a", "content" * 9000 + os.urandom(9000).hex())), base=False)
    blob = max((tmp_path / "image/blobs/sha256").iterdir(), key=lambda path: path.stat().st_size)
    content = bytearray(blob.read_bytes())
    content[4] ^= 1  # The time in gzip's header, which changes nothing that is unpacked.
    blob.write_bytes(content)
    assert_refused(name, "(?i)digest")


@pytest.mark.parametrize(
    ("description", "reason"),
    [
        ({"architecture": "s390x"}, "not for this machine"),
        ({"rootfs": {"type": "layers", "diff_ids": ["sha256:../../x"]}}, "cannot be used"),
        ({"rootfs": {"type": "layers", "diff_ids": [digest(b"")] * 128}}, "at most 127"),
        ({"config": {"Env": ["A=\0"]}}, "cannot be used"),
    ],
)
@pytest.mark.long
def test_an_unusable_description_is_refused(tmp_path, description, reason):
    assert_refused(image(tmp_path / "image", layer(), base=False, description=description), reason)


def test_bombs_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(pulling, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr(pulling, "MAX_ENTRIES", 100)
    crowd = layer(*(file(str(number)) for number in range(101)))
    assert_refused(image(tmp_path / "crowd", crowd, base=False), "more bytes or files")
    assert_refused(image(tmp_path / "zeros", layer(file("a", "0" * (8 << 20))), base=False), "too large|more bytes")
    subprocess.run("truncate -s 1T sparse && tar -Scf sparse.tar sparse", shell=True, cwd=tmp_path, check=True)
    assert_refused(image(tmp_path / "holes", (tmp_path / "sparse.tar").read_bytes(), base=False), "more bytes")


def test_layers_are_stored_once_however_many_pull(tmp_path):
    names = [image(tmp_path / each, layer(file("name", each))) for each in ("one", "two")]
    reports = []

    def use(name):
        with SyncSandbox(None, machine(name), on_progress=reports.append) as box:
            return box.run("cat /name").stdout

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(use, names * 2)) == ["one", "two"] * 2
    assert sum(report.startswith("Pulling") for report in reports) == 2
    assert sum(report.endswith("100%") for report in reports) == 2
    assert (len(stored("layers")), stored("work")) == (3, [])


@pytest.mark.long
def test_an_archive_is_read_again_when_it_changes(tmp_path):
    archive = tmp_path / "an image.tar"
    for text in ("one", "two"):
        archive.unlink(missing_ok=True)
        source = image(tmp_path / text, layer(file("name", text)))
        subprocess.run(["skopeo", "copy", "-q", source, f"docker-archive:{archive}"], check=True)
        assert output_of(f"docker-archive:{archive}", "cat /name") == text
    with pytest.raises(BackendError, match="there is no file"):
        output_of(f"docker-archive:{tmp_path}/absent.tar", "true")


def test_a_command_cannot_choose_an_image_of_the_hosts(busybox, workspace):
    (workspace / "image").symlink_to(busybox.removeprefix("oci:"))
    with pytest.raises(PolicyError, match="link"), SyncSandbox(workspace, default(f"oci:{workspace}/image")) as box:
        box.run("true")


@pytest.mark.long
def test_prune_shows_images_and_removes_them_on_request(tmp_path, busybox):
    closed = layer(directory("closed", uid=7, mode=0o700), file("closed/big", "x" * (20 << 20), uid=7))
    with SyncSandbox(None, machine(busybox)) as running:
        before = next(each for each in manage.state_usage() if each.kind == "images")
        output_of(image(tmp_path / "other", closed), "true")
        manage.prune()
        after = next(each for each in manage.state_usage() if each.kind == "images")
        assert (before.count, after.count) == (1, 2)
        assert after.bytes - before.bytes >= 20 << 20
        assert f"Removed images: oci:{tmp_path}/other." in cli("prune", "--images").stdout
        assert len(stored("layers")) == 1
        assert running.run("cat /home/app/own").stdout == "app's\n"


def test_a_record_of_version_1_opens():
    records = state_root() / "images/records"
    records.mkdir(exist_ok=True)
    shutil.copy(SAMPLES / "image-1.json", records / "sample.json")
    found = store.find("sample")
    assert (found.name, found.config["WorkingDir"], len(found.layers)) == ("example.com/task:1", "/app", 2)
