"""The gate's decisions, on real repositories and with no sandbox."""

import os
import shutil
import stat
import subprocess
from contextlib import closing

import pytest

from sandbox._git.program import GitError
from sandbox._protection.exchange import gate as gate_module
from sandbox._protection.exchange.changes import SUBMODULE, Blob
from sandbox._protection.exchange.directory import GitDirectory
from sandbox._protection.exchange.gate import Gate, Provenance, as_a_file, blobs_of, content_of, git_mode
from sandbox._protection.exchange.host import HostRepository
from sandbox._protection.ledger import Ledger
from sandbox._trees.entry import Entry
from sandbox._workspace.resolver import Root

CURRENT, OLD, NEW = Provenance.CURRENT, Provenance.OLD, Provenance.NEW
PLAIN, EXECUTABLE, LINK = 0o100644, 0o100755, 0o120000
HOOK = "hooks/run"
MAIN = "refs/heads/main"
ABSENT = "1" * 40


class Repository:
    """A bare repository in which all below `hooks` is protected. `files` stands for the person's work tree."""

    def __init__(self, root, ledger):
        self.path = root.path
        self.git("init", "-q", "--bare", "--template=")
        self.host = HostRepository(shutil.which("git"), GitDirectory(root))
        self.ledger = ledger
        self.files = {}
        self.gate = self.new_gate()

    def new_gate(self):
        def on_host(path):
            return [self.files[path]] if path in self.files else []

        return Gate(self.host, self.ledger, lambda path: path.startswith("hooks/"), on_host, "test", lambda: ["hooks"])

    def git(self, *arguments, stdin=b""):
        environment = {"PATH": os.environ["PATH"], "GIT_DIR": self.path, "GIT_CONFIG_NOSYSTEM": "1"}
        done = subprocess.run(["git", *arguments], input=stdin, env=environment, capture_output=True, check=True)
        return done.stdout.decode().strip()

    def commit(self, files, *parents, mode=PLAIN):
        """A commit whose tree has exactly these files. The gate is not told of it."""
        script = b"commit refs/scratch\nmark :1\ncommitter A <a@example.com> 0 +0000\ndata 0\n"
        for word, parent in zip(("from", "merge"), parents, strict=False):
            script += f"{word} {parent}\n".encode()
        script += b"deleteall\n"
        for path, content in files.items():
            script += b"M %o inline %s\ndata %d\n%s\n" % (mode, path.encode(), len(content), content)
        return self.git("fast-import", "--quiet", "--force", stdin=script + b"\nget-mark :1\n")

    def history(self, *versions, mode=PLAIN):
        """The person's branch, with a commit for each version of the hook. None leaves the hook out."""
        commits = []
        for content in versions:
            files = {} if content is None else {HOOK: content}
            commits.append(self.commit(files, *commits[-1:], mode=mode))
        self.gate.set_references({MAIN: commits[-1]}, [])
        return commits

    def provenance(self, content, mode=PLAIN):
        return self.gate.provenance_of_file(HOOK, Entry.of(mode, content))

    def store(self, content, mode=PLAIN):
        return Blob(mode, self.git("hash-object", "-w", "--stdin", stdin=content))

    def lose(self, name):
        os.unlink(f"{self.path}/objects/{name[:2]}/{name[2:]}")


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repository").mkdir()
    with closing(Root(tmp_path / "repository")) as root, closing(Ledger()) as ledger:
        yield Repository(root, ledger)


def blob(content, mode=PLAIN):
    return blobs_of(Entry.of(mode, content), "sha1")[0]


def test_a_version_is_current_old_or_new(repo):
    repo.history(b"first\n", b"second\n")
    repo.files[HOOK] = Entry.of(PLAIN, b"unsaved\n")
    found = [repo.provenance(text) for text in (b"unsaved\n", b"second\n", b"first\n", b"other\n")]
    assert found == [CURRENT, CURRENT, OLD, NEW]
    assert repo.gate.provenance("hooks/other", blob(b"second\n")) is NEW
    assert repo.gate.is_committed(HOOK, blob(b"second\n"))
    assert repo.gate.is_committed(HOOK, blob(b"first\n"))
    assert not repo.gate.is_committed(HOOK, blob(b"unsaved\n"))


@pytest.mark.parametrize(("versions", "expected"), [([b"a\n"], NEW), ([None, b"a\n"], OLD), ([b"a\n", None], CURRENT)])
def test_a_deletion_is_a_version_too(repo, versions, expected):
    repo.history(*versions)
    assert repo.gate.provenance_of_file(HOOK, None) is expected
    repo.files[HOOK] = None
    assert repo.gate.provenance(HOOK, None) is CURRENT


def test_a_command_cannot_make_a_file_executable(repo):
    repo.history(b"a\n")
    assert repo.provenance(b"a\n", EXECUTABLE) is NEW
    repo.files[HOOK] = Entry.of(EXECUTABLE, b"b\n")
    assert repo.provenance(b"a\n", EXECUTABLE) is CURRENT


def test_new_content_is_refused_with_all_its_descendants(repo):
    [start] = repo.history(b"a\n")
    plain = repo.commit({HOOK: b"a\n", "notes": b"some notes"}, start)
    changed = repo.commit({HOOK: b"b\n"}, plain)
    bare = repo.commit({HOOK: b"b\n", "folder/HEAD": b"head"}, changed)
    verdict = repo.gate.check([bare])
    assert verdict.refused == {changed: {HOOK}, bare: {HOOK, "folder/HEAD"}}
    assert verdict.parents == {plain: [start], changed: [plain], bare: [changed]}
    assert [(diff.commit, diff.path) for diff in verdict.new_versions] == [(changed, HOOK), (bare, "folder/HEAD")]
    assert verdict.reverted_paths == set()

    assert repo.gate.last_passing_commit(verdict, MAIN, start, bare) == plain
    assert repo.gate.last_passing_commit(verdict, MAIN, None, bare) == plain
    assert repo.gate.last_passing_commit(verdict, MAIN, plain, bare) is None
    assert repo.gate.last_passing_commit(verdict, MAIN, repo.commit({}, start), bare) is None
    assert repo.gate.last_passing_commit(verdict, "refs/tags/v1", None, bare) is None


def test_an_old_version_passes_and_is_reported(repo):
    _, tip = repo.history(b"a\n", b"b\n")
    reverted = repo.commit({HOOK: b"a\n"}, tip)
    verdict = repo.gate.check([reverted])
    assert (verdict.refused, verdict.reverted_paths) == ({}, {HOOK})
    assert repo.gate.check([repo.commit({HOOK: b"b\n"}, reverted)]).reverted_paths == set()


def test_a_clean_merge_passes_and_is_remembered(repo):
    repo.history(b"1\n2\n3\n", b"one\n2\n3\n", b"1\n2\nthree\n")
    assert repo.provenance(b"one\n2\nthree\n", EXECUTABLE) is NEW
    assert repo.provenance(b"three\n2\none\n") is NEW
    assert repo.provenance(b"1\n") is NEW
    assert repo.gate.provenance(HOOK, repo.store(b"one\n2\nthree\n")) is CURRENT
    assert repo.new_gate().provenance(HOOK, blob(b"one\n2\nthree\n")) is CURRENT


def test_a_tainted_version_is_new_until_it_is_approved(repo):
    repo.history(b"a\n")
    repo.gate.taint(HOOK, blob(b"a\n"))
    assert repo.provenance(b"a\n") is NEW
    repo.gate.approve(HOOK, blob(b"a\n"))
    assert repo.provenance(b"a\n") is CURRENT


def test_only_the_persons_references_are_history(repo):
    held = repo.commit({HOOK: b"a\n"})
    references = {"refs/sandbox/held/1": held, "ORIG_HEAD": held, "HEAD": f"ref: {MAIN}", "refs/heads/broken": ""}
    repo.gate.set_references(references, [])
    assert repo.gate.tips == set()
    assert not repo.gate.contains(held)
    assert not repo.gate.contains(ABSENT)
    assert repo.provenance(b"a\n") is NEW
    repo.gate.set_references({MAIN: held}, [], moved_by_commands=[MAIN])
    assert repo.gate.contains(held)
    assert repo.provenance(b"a\n") is OLD
    repo.gate.set_references({MAIN: held}, [])
    assert repo.provenance(b"a\n") is CURRENT


def test_a_file_that_a_merge_could_take_for_a_protected_one_is_refused(repo):
    text = b"".join(b"line %d\n" % number for number in range(9))
    root, _ = repo.history(None, text)
    similar = repo.commit({"notes": text + b"more\n"}, root)
    different = repo.commit({"notes": text.upper()}, root)
    assert repo.gate.check([similar, different]).refused == {similar: {"notes"}}


def test_a_submodules_commit_passes_if_its_history_has_it(repo):
    assert repo.gate.provenance(HOOK, Blob(SUBMODULE, ABSENT)) is NEW
    repo.gate.submodule_has = lambda path, commit: True
    assert repo.gate.provenance(HOOK, Blob(SUBMODULE, ABSENT)) is CURRENT
    assert repo.gate.provenance(HOOK, Blob(PLAIN, ABSENT)) is NEW


def test_line_ends_count_as_converted_only_if_all_are(repo):
    repo.history(b"a\nb\n")
    assert repo.provenance(b"a\r\nb\r\n") is CURRENT
    assert repo.provenance(b"a\r\nb\n") is NEW
    assert repo.provenance(b"", stat.S_IFDIR) is NEW


def test_a_blob_becomes_the_file_that_git_would_write(repo):
    stored = repo.store(b"a\n")
    assert blobs_of(Entry.of(0o100664, b"a\n"), "sha1") == [stored]
    assert as_a_file(repo.host, stored, has_crlf=False) == Entry.of(PLAIN, b"a\n")
    assert as_a_file(repo.host, stored, has_crlf=True).content == b"a\r\n"
    assert as_a_file(repo.host, stored._replace(mode=LINK), has_crlf=True) == Entry.of(0o120777, b"a\n")
    assert as_a_file(repo.host, Blob(PLAIN, ABSENT), has_crlf=False).content is None
    assert [content_of(repo.host, stored, limit) for limit in (1, 2, 3)] == [None, b"a\n", b"a\n"]
    assert [git_mode(mode) for mode in (0o100700, 0o100611, 0o120777)] == [EXECUTABLE, PLAIN, LINK]
    assert [repo.gate.is_stored(Entry.of(PLAIN, text)) for text in (b"a\n", b"b\n")] == [True, False]


def test_a_file_that_a_command_checked_out_is_remembered(repo):
    repo.gate.note_brought(HOOK, Entry.of(PLAIN, b"a\n"))
    assert [repo.gate.was_brought(HOOK, Entry.of(PLAIN, text)) for text in (b"a\n", b"b\n")] == [True, False]


def test_a_file_that_could_not_be_read_is_new(repo):
    repo.history(b"a\n")
    assert repo.gate.provenance_of_file(HOOK, Entry(PLAIN, unsaved="too large")) is NEW


def test_a_file_without_crlf_is_one_blob():
    assert len(blobs_of(Entry.of(PLAIN, b"no line end"), "sha1")) == 1


def test_a_pruned_branch_does_not_stop_the_gate(repo):
    [kept] = repo.history(b"a\n")
    pruned = repo.commit({HOOK: b"a\n", "notes": b"1"}, kept)
    deleted = repo.commit({HOOK: b"a\n", "notes": b"2"}, pruned)
    repo.gate.set_references({MAIN: kept, "refs/heads/deleted": deleted}, [])
    repo.lose(pruned)
    with pytest.raises(GitError):
        repo.provenance(b"b\n")
    repo.gate.set_references({MAIN: kept}, [])
    assert repo.provenance(b"b\n") is NEW


def test_branches_are_searched_before_tags(repo, monkeypatch):
    monkeypatch.setattr(gate_module, "_SEARCHED_TIPS", 1)
    tagged = repo.commit({HOOK: b"tagged\n"})
    repo.gate.set_references({"refs/tags/v1": tagged, MAIN: repo.commit({HOOK: b"a\n"})}, [])
    assert [repo.provenance(b"a\n"), repo.provenance(b"tagged\n")] == [CURRENT, OLD]


def test_git_is_asked_once_about_many_paths(repo, monkeypatch):
    paths = {f"hooks/{number}" for number in range(60)}
    old = repo.commit(dict.fromkeys([*paths, "notes"], b"a\n"))
    references = {MAIN: repo.commit(dict.fromkeys(paths, b"b\n"), old)}
    repo.gate.set_references(references, [])
    repo.gate.prefetch(paths)
    repo.gate.set_references(references, [])
    monkeypatch.setattr(repo.host, "program", "/no/git")
    assert {repo.gate.provenance(path, blob(b"a\n")) for path in paths} == {OLD}


def test_a_links_target_is_never_merged(repo):
    repo.history(b"1\n2\n3", b"one\n2\n3", b"1\n2\nthree", mode=LINK)
    assert repo.provenance(b"one\n2\nthree", LINK) is NEW


@pytest.mark.parametrize(("mode", "expected"), [(PLAIN, CURRENT), (EXECUTABLE, NEW)])
def test_the_work_tree_is_a_side_of_a_merge_if_its_mode_agrees(repo, mode, expected):
    repo.history(b"1\n2\n3\n", b"one\n2\n3\n")
    repo.files[HOOK] = Entry.of(mode, b"1\n2\nthree\n")
    assert repo.gate.provenance(HOOK, repo.store(b"one\n2\nthree\n")) is expected


@pytest.mark.parametrize(
    ("middle", "expected"),
    [(b"-\n" * 1998, CURRENT), (b"-\n" * 1999, NEW), (b"-" * (1 << 20) + b"\n", NEW)],
    ids=["most lines", "too many lines", "too many bytes"],
)
def test_only_small_files_are_merged(repo, middle, expected):
    repo.history(b"1\n%s3\n" % middle, b"one\n%s3\n" % middle, b"1\n%sthree\n" % middle)
    assert repo.gate.provenance(HOOK, repo.store(b"one\n%sthree\n" % middle)) is expected


def test_an_approved_version_is_a_side_of_a_merge(repo):
    repo.history(b"1\n2\n3\n", b"one\n2\n3\n")
    assert repo.provenance(b"one\n2\nthree\n") is NEW
    repo.gate.approve(HOOK, repo.store(b"1\n2\nthree\n"))
    assert repo.provenance(b"one\n2\nthree\n") is CURRENT


def test_a_version_that_is_too_large_to_merge_is_left_out(repo):
    repo.history(b"-" * (2 << 20), b"1\n2\n3\n", b"one\n2\n3\n", b"1\n2\nthree\n")
    assert repo.provenance(b"one\n2\nthree\n") is CURRENT


def test_a_branch_moves_towards_a_refused_merge_by_its_first_parent(repo):
    [start] = repo.history(b"a\n")
    first, second = (repo.commit({HOOK: b"a\n", name: b"some text"}, start) for name in ("first", "second"))
    merge = repo.commit({HOOK: b"b\n"}, first, second)
    assert repo.gate.last_passing_commit(repo.gate.check([merge]), MAIN, start, merge) == first


def test_a_commit_is_not_contained_if_git_fails(repo, monkeypatch):
    [commit] = repo.history(b"a\n")
    assert repo.gate.contains(commit)
    monkeypatch.setattr(repo.host, "program", "/no/git")
    assert not repo.gate.contains(commit)
