"""The resolver's bounds, flags and descriptors, without a sandbox around it."""

import errno
import fcntl
import os
import stat
from contextlib import closing

import pytest

from sandbox import DeniedError, FileError, RequestError
from sandbox._workspace.resolver import ENTER, LIST, MAX_DEPTH, READ, Root, opened
from tests.support import write_files


@pytest.fixture
def root(workspace):
    """Also fails a test that leaves a descriptor open."""
    write_files(workspace, {"a/b/c/f": "content"})
    before = set(os.listdir("/proc/self/fd"))
    with closing(Root(workspace)) as root:
        yield root
    assert set(os.listdir("/proc/self/fd")) <= before


def resolved(root, path, **options):
    with root.locate(path, **options) as location:
        return location.path


def error_number(root, path, **options):
    with pytest.raises(FileError) as caught:
        resolved(root, path, **options)
    return caught.value.errno


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_as_many_links_are_followed_as_by_the_kernel(root, workspace):
    (workspace / "link1").symlink_to("a")
    for number in range(2, 42):
        (workspace / f"link{number}").symlink_to(f"link{number - 1}")
    assert (os.path.exists(workspace / "link40"), os.path.exists(workspace / "link41")) == (True, False)
    assert resolved(root, "link40") == "a"
    assert error_number(root, "link41") == errno.ELOOP


def test_length_and_depth_are_bounded(root):
    longest = "./" * 2047 + "aa"
    assert resolved(root, longest) == "aa"
    for path in ("", "a\0", f"{longest}a", "\ud800"):
        with pytest.raises(RequestError, match=r"A path must|not a possible file name"):
            resolved(root, path)
    deepest = "d/" * MAX_DEPTH + "f"
    assert resolved(root, deepest) == deepest
    assert error_number(root, f"d/{deepest}") == errno.ENAMETOOLONG


def test_links_can_be_left_or_refused(root, workspace):
    (workspace / "link").symlink_to("a")
    with root.locate("link/b") as location:
        assert (location.path, location.links) == ("a/b", ["link"])
    assert resolved(root, "link/b", follow=False) == "a/b"
    assert resolved(root, "link", follow=False) == "link"
    assert resolved(root, "link", links=False) == "link"
    assert error_number(root, "link/b", links=False) == errno.ELOOP
    with pytest.raises(FileError, match="loop"), root.locate_listed("link/b"):
        pass
    with pytest.raises(FileError, match="loop"):
        root.below("link/b")


def test_a_link_that_appears_after_the_walk_is_not_followed(root, workspace):
    with root.locate("late") as location:
        (workspace / "late").symlink_to("a/b/c/f")
        assert stat.S_ISLNK(location.status().st_mode)
        with pytest.raises(OSError, match="symbolic links"):
            location.open(os.O_RDONLY)
        with pytest.raises(OSError, match="symbolic links"), location.opened(os.O_RDONLY):
            pass
    with pytest.raises(FileError), root.locate("new/f") as location:
        (workspace / "new").symlink_to("a")
        root.make_parents(location)


@pytest.mark.parametrize("flags", [ENTER, LIST, READ])
def test_no_flags_follow_a_link(root, workspace, flags):
    (workspace / "link").symlink_to("a")
    os.close(os.open("a", flags, dir_fd=root.fd))
    with pytest.raises(OSError, match=r"symbolic links|Not a directory"):
        os.open("link", flags, dir_fd=root.fd)
    with pytest.raises(OSError, match=r"symbolic links|Not a directory"), opened("link", flags, root.fd):
        pass


def test_opening_neither_waits_nor_asks_for_more_than_it_needs(root, workspace):
    with opened("a", ENTER, root.fd) as fd:
        assert fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH
    os.mkfifo(workspace / "fifo")
    with opened("fifo", READ, root.fd) as fd:
        assert not os.get_blocking(fd)
        assert fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    with pytest.raises(NotADirectoryError), opened("a/b/c/f", LIST, root.fd):
        pass
    assert error_number(root, "fifo/below") == errno.ENOTDIR


@pytest.mark.parametrize(
    ("path", "name", "resolves_to", "missing", "wants_directory"),
    [
        (".", ".", "", [], True),
        ("a/b", "b", "a/b", [], False),
        ("a/b/", "b", "a/b", [], True),
        ("a/b/..", "a", "a", [], True),
        ("a/b/c/..", "b", "a/b", [], True),
        ("a/x/y/z", "z", "a/x/y/z", ["x", "y"], False),
        ("#x/-y/", "-y", "#x/-y", ["#x"], True),
        ("x/y/a/f", "f", "x/y/a/f", ["x", "y", "a"], False),
        ("x/a/b/.", "b", "x/a/b", ["x", "a"], True),
    ],
)
def test_locations(root, workspace, path, name, resolves_to, missing, wants_directory):
    with root.locate(path) as location:
        assert (location.name, location.path) == (name, resolves_to)
        assert (location.missing, location.wants_directory) == (missing, wants_directory)
        if not missing:
            assert os.path.samestat(location.status(), (workspace / resolves_to).stat())


def test_nothing_is_found_below_a_missing_directory(root, workspace):
    (workspace / "link").symlink_to("a")
    assert resolved(root, "x/link") == "x/link"
    assert resolved(root, "x/y/link") == "x/y/link"
    assert error_number(root, "x/../a") == errno.ENOENT
    assert error_number(root, "x/y/../../a") == errno.ENOENT
    with pytest.raises(FileError), root.locate("x/link") as location:
        location.unlink()
    assert (workspace / "link").is_symlink()


def test_above_the_root_only_its_own_path_may_be_taken(root, workspace):
    assert resolved(root, "../" * 50 + str(workspace / "a")) == "a"
    for path in ("/", "..", "../aa/a", "../zz/a", f"../other/../{workspace.name}/a"):
        with pytest.raises(DeniedError, match="outside the workspace"):
            resolved(root, path)


def test_an_alias_is_another_absolute_path_of_the_root(root, workspace):
    assert root.alias is None
    for alias in ("/aaa/project", "/zzz/project"):
        root.set_paths(str(workspace), alias)
        assert root.alias == alias
        assert resolved(root, f"{alias}/a") == resolved(root, f"{workspace}/a") == "a"


def test_an_inner_root_follows_its_directory_and_cannot_be_left(root, workspace):
    with closing(root.below("a/b")) as inner:
        assert inner.path == f"{workspace}/a/b"
        (workspace / "a").rename(workspace / "moved")
        with inner.locate("c/f") as location:
            assert location.status().st_size == len("content")
        with pytest.raises(DeniedError):
            resolved(inner, "..")
    assert resolved(root, "moved") == "moved"


def test_a_closed_root_refuses_and_an_operation_in_progress_goes_on(root, workspace):
    with root.locate("a") as location:
        root.close()
        assert stat.S_ISDIR(location.status().st_mode)
    with pytest.raises(RequestError, match="closed"):
        resolved(root, "a")
    with pytest.raises(RequestError, match="Name a directory that exists"):
        Root(workspace / "absent")


def test_a_root_can_take_over_a_descriptor(root, workspace):
    fd = os.open(workspace / "a", LIST)
    with closing(Root("/elsewhere", fd=fd)) as other, other.locate("/elsewhere/b") as location:
        assert os.path.samestat(location.status(), (workspace / "a/b").stat())


@pytest.mark.parametrize("mode", [0o000, 0o311, 0o555, 0o644, 0o750])
def test_unlocking_lasts_for_the_block(root, workspace, mode):
    directories = [workspace / "a/b", workspace / "a", workspace]
    for directory in directories:
        directory.chmod(mode)
    with root.locate_listed("a/b/c") as location:
        assert location.status() is not None
        assert [mode_of(directory) for directory in directories] == [mode | 0o700] * 3
    for directory in reversed(directories):
        assert mode_of(directory) == mode
        directory.chmod(0o700)


def test_unlocking_does_not_touch_an_accessible_directory(root, monkeypatch):
    """Even a change to the same mode would look like a change to whoever watches the directory."""
    changes = []
    monkeypatch.setattr(os, "chmod", lambda *arguments: changes.append(arguments))
    with root.unlocked("a/b"):
        assert changes == []


def test_unlocking_stops_at_a_link(root, workspace, tmp_path):
    (tmp_path / "outside").mkdir(mode=0o500)
    (workspace / "link").symlink_to(tmp_path / "outside")
    with root.unlocked("link"):
        assert mode_of(tmp_path / "outside") == 0o500


@pytest.mark.parametrize(("user", "is_given_away"), [(0, True), (1, False), (1000, False)])
def test_new_directories_go_to_the_owner_when_root_makes_them(root, workspace, monkeypatch, user, is_given_away):
    owners = []
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setattr(os, "fchown", lambda fd, *owner: owners.append(owner))
    with root.locate("x/y/f") as location:
        root.make_parents(location)
        assert os.path.samestat(os.fstat(location.parent), (workspace / "x/y").stat())
    assert mode_of(workspace / "x") == mode_of(workspace / "a")
    owner = (workspace.stat().st_uid, workspace.stat().st_gid)
    assert owners == ([owner, owner] if is_given_away else [])


def test_a_parent_that_another_process_has_made_meanwhile_is_used(root, workspace):
    with root.locate("x/f") as location:
        (workspace / "x").mkdir()
        root.make_parents(location)
        assert os.path.samestat(os.fstat(location.parent), (workspace / "x").stat())
