import os

import pytest

from sandbox import SandboxPolicy, SyncSandbox
from tests.support import git, repository, write_files

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def tools(workspace):
    with SyncSandbox(workspace, "read-only") as box:
        yield box


def found(tools, pattern, **arguments):
    result = tools.call("glob", {"pattern": pattern, **arguments})
    assert not result.is_error, result.text
    return result.details["matches"]


def lines(tools, pattern, **arguments):
    result = tools.call("grep", {"pattern": pattern, **arguments})
    assert not result.is_error, result.text
    return [(each["path"], each["line"], each["text"]) for each in result.details["matches"]]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.py", ["a.py", "src.py", "src/b.py", "src/deep/c.py"]),
        ("**/*.py", ["a.py", "src.py", "src/b.py", "src/deep/c.py"]),
        ("./*.py", ["a.py", "src.py"]),
        ("src/*.py", ["src/b.py"]),
        ("src/**/*.py", ["src/b.py", "src/deep/c.py"]),
        ("*.{ts,tsx}", ["src/d.ts", "src/e.tsx"]),
        ("{src,.github}/*/*", [".github/flows/f.yml", "src/deep/c.py"]),
        (".github/**/*.yml", [".github/flows/f.yml", ".github/g.yml"]),
        ("src/deep/", ["src/deep/c.py"]),
        ("[ab].p?", ["a.py", "src/b.py"]),
        ("absent/*", []),
        ("app/[id]/[x].md", ["app/[id]/[x].md"]),
        ("*a*a*a*a*a*a*a*a*a*a*a*a*b", []),
    ],
)
def test_glob_meaning(tools, workspace, pattern, expected):
    names = ["a.py", "src.py", "src/b.py", "src/deep/c.py", "src/d.ts", "src/e.tsx", ".github/flows/f.yml"]
    write_files(workspace, dict.fromkeys([*names, ".github/g.yml", "app/[id]/[x].md", "a" * 200], ""))
    assert found(tools, pattern) == expected
    if "/" in pattern:
        assert found(tools, f"{workspace}/{pattern}") == expected


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_ignore_files_mean_what_they_mean_to_git(tools, workspace, newline, mark):
    rules = [
        "*.log",
        "",
        "# note",
        "!keep.log",
        "/top",
        "out/",
        "docs/**",
        "!docs/in.md",
        "a/**/z",
        "tmp*",
        "!tmp-dir/",
    ]
    names = ["x.log", "keep.log", "top", "s/top", "out/f", "s/out", "docs/o.md", "docs/in.md", "a/z", "a/b/z", "é.log"]
    write_files(workspace, dict.fromkeys([*names, "s/x.log", "s/own", "own", "tmp1", "tmp-dir/f", "tmp-dir/y.log"], ""))
    write_files(workspace, {".gitignore": mark + newline.join(rules), "s/.gitignore": "!x.log\nown\n"})
    git(workspace, "init", "-q")
    assert found(tools, "*") == sorted(git(workspace, "ls-files", "-o", "--exclude-standard").split())


def test_skipped_places_are_searched_when_named(tools, workspace):
    places = [".git", "target", "node_modules/p/dist", ".venv", "dist", "build", "ignored", "logs"]
    write_files(workspace, {f"{place}/f.txt": "needle" for place in places})
    write_files(workspace, {".gitignore": "ignored/\nlogs/*\n", ".venv/.gitignore": "*", "f.txt": "needle"})
    assert lines(tools, "needle") == [("f.txt", 1, "needle")]
    for place in places:
        top = place.partition("/")[0]
        assert found(tools, "*.txt", path=top) == found(tools, f"{top}/**/*.txt") == [f"{place}/f.txt"]
        assert lines(tools, "needle", path=f"{place}/f.txt") == [(f"{place}/f.txt", 1, "needle")]
    assert found(tools, "**/node_modules/**/*.txt") == ["node_modules/p/dist/f.txt"]


def test_links(tools, workspace, tmp_path):
    write_files(tmp_path, {"outside/canary": "needle", "ws/real/file": "needle"})
    for name, target in {"out": "../outside", "leak": "../outside/canary", "in": "real", "alias": "real/file"}.items():
        (workspace / name).symlink_to(target)
    (workspace / "loop").symlink_to("loop")
    assert found(tools, "*") == ["alias", "real/file"]
    assert found(tools, "in/*") == found(tools, "*", path="in") == ["real/file"]
    assert found(tools, "o*/*") == []
    assert lines(tools, "needle") == [("real/file", 1, "needle")]
    for arguments in ({"pattern": "out/*"}, {"pattern": "../outside/*"}, {"pattern": "*", "path": "out"}):
        assert tools.call("glob", arguments).details == {"error": "outside_workspace"}
    assert tools.call("glob", {"pattern": "*/../../*"}).is_error
    assert tools.call("grep", {"pattern": "needle", "path": "leak"}).details == {"error": "outside_workspace"}
    assert tools.call("grep", {"pattern": "needle", "path": "absent"}).details == {"error": "not_found"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_grep_however_the_file_was_saved(tools, workspace, encoding, newline):
    (workspace / "f").write_bytes(newline.join(["first", "", "un café", "last"]).encode(encoding))
    assert lines(tools, "^first$|^last$") == [("f", 1, "first"), ("f", 4, "last")]
    assert lines(tools, "CAFÉ$", case_insensitive=True) == lines(tools, "un ca") == [("f", 3, "un café")]
    assert lines(tools, "^$") == [("f", 2, "")]
    assert lines(tools, r"first\s+un") == []


def test_grep_context_and_filter(tools, workspace):
    write_files(workspace, {"s/a.py": "1\nhit\n3\nhit\n5\n6\n", "b.txt": "hit\n"})
    result = tools.call("grep", {"pattern": "hit", "glob": "*.py", "context": 1})
    assert result.text.split() == ["s/a.py-1-1", "s/a.py:2:hit", "s/a.py-3-3", "s/a.py:4:hit", "s/a.py-5-5"]
    assert result.details["count"] == 2


def test_grep_says_what_it_skipped(tools, workspace):
    write_files(workspace, {"binary": b"needle\0", "text": "x" * 200_000 + "needle"})
    os.mkfifo(workspace / "fifo")
    with open(workspace / "sparse", "wb") as file:
        file.truncate(1 << 40)
    result = tools.call("grep", {"pattern": "needle"})
    (match,) = result.details["matches"]
    assert match["text"].endswith("xneedle")
    assert len(match["text"]) < 600
    assert "1 binary" in result.text
    assert "1 oversized" in result.text


def test_grep_patterns(tools, workspace):
    write_files(workspace, {"f": "a" * 100_000 + "!"})
    assert lines(tools, "(a+)+$") == []
    result = tools.call("grep", {"pattern": "(?<=a)b"})
    assert (result.details["error"], "look-around" in result.text) == ("invalid_pattern", True)


def test_limits_are_announced(tools, workspace):
    write_files(workspace, {f"{number:04}-{'n' * 50}": "hit" for number in range(1001)})
    for result, count in ((tools.call("glob", {"pattern": "*"}), 1000), (tools.call("grep", {"pattern": "hit"}), 500)):
        assert (result.details["count"], result.details["truncated"]) == (count, True)
        assert len(result.text) < 30_000
        assert "Narrow" in result.text


def test_a_name_that_is_not_utf8(tools, workspace):
    (workspace / os.fsdecode(b"caf\xe9")).write_text("hit")
    for name, pattern in (("glob", "caf*"), ("grep", "hit")):
        assert "caf" in tools.call(name, {"pattern": pattern}).model_dump_json()


def test_what_git_tracks_is_searched_wherever_it_is(tools, workspace):
    tracked = ["kept.log", "out/deep/kept", "src/cli/build/run.py"]
    others = ["build/made", "other.log", "out/deep/made", "out/made", "src/cli/build/made.log", "src/cli/build/new.py"]
    write_files(workspace, dict.fromkeys(tracked, "needle"))
    repository(workspace)
    write_files(
        workspace, {".gitignore": "*.log\nout/\n", "out/.gitignore": "!made", **dict.fromkeys(others, "needle")}
    )
    assert [path for path, _, _ in lines(tools, "needle")] == sorted([*tracked, "src/cli/build/new.py"])
    assert found(tools, "run.py") == found(tools, "run.py", path="src") == ["src/cli/build/run.py"]
    assert "Not searched, as build output: build/." in tools.call("grep", {"pattern": "needle"}).text
    git(workspace, "add", "build")
    assert found(tools, "mad?") == ["build/made"]


@pytest.mark.parametrize("users_file", [".config/git/ignore", "named"])
def test_every_source_of_ignore_rules_counts_as_it_does_for_git(tools, workspace, home, users_file):
    write_files(home, {users_file: "*.user\n*.back\n"})
    if users_file == "named":
        write_files(home, {".gitconfig": "[core]\nexcludesFile = ~/named\n"})
    names = ["a.user", "a.back", "a.own", "kept.own", "top", "s/top", "s/a.user", "s/a.own", "a.inner"]
    for place in (repository(workspace), repository(workspace / "inner")):
        write_files(place, dict.fromkeys(names, ""))
    write_files(workspace, {".git/info/exclude": "*.own\n/top\n!*.back\n", ".gitignore": "!kept.own\n"})
    write_files(workspace, {"inner/.git/info/exclude": "/a.inner\n"})
    listing = ("ls-files", "-co", "--exclude-standard")
    expected = [path for path in git(workspace, *listing).split() if path != "inner/"]
    expected += [f"inner/{path}" for path in git(workspace / "inner", *listing).split()]
    assert found(tools, "*") == sorted(expected)
    assert found(tools, "*", path="s") == ["s/top"]


def test_a_linked_worktree_is_searched_by_its_own_index(tmp_path):
    write_files(tmp_path / "main", {"src/build/run.py": ""})
    git(repository(tmp_path / "main"), "worktree", "add", "-q", "../linked")
    with SyncSandbox(tmp_path / "linked", "read-only") as box:
        assert found(box, "*.py") == ["src/build/run.py"]


def test_a_repository_cannot_make_a_search_depend_on_files_outside(tools, workspace, tmp_path):
    write_files(repository(tmp_path / "outside"), {".git/info/exclude": "guess\n"})
    secret = tmp_path / "outside/.git/info/exclude"
    git(repository(workspace / "named"), "config", "core.excludesFile", secret)
    (exclude := repository(workspace / "linked") / ".git/info/exclude").unlink()
    exclude.symlink_to(secret)
    write_files(workspace, {".git": f"gitdir: {tmp_path}/outside/.git\n"})
    write_files(workspace, dict.fromkeys(guesses := ["guess", "linked/guess", "named/guess"], ""))
    assert found(tools, "guess") == guesses


def test_a_damaged_index_tracks_nothing(tools, workspace):
    write_files(repository(workspace), {".git/index": b"DIRC\0\0\0\2\xff\xff\xff\xff", "build/f": ""})
    assert found(tools, "*") == ["tracked.txt"]


def test_glob_lists_directories(tools, workspace):
    write_files(workspace, dict.fromkeys(["packages/api/a.py", "packages/web/b.ts", "packages/ignored/c"], ""))
    write_files(workspace, {".gitignore": "ignored/"})
    result = tools.call("glob", {"pattern": "packages/*"})
    assert result.text.split() == result.details["directories"] == ["packages/api/", "packages/web/"]
    assert tools.call("glob", {"pattern": "packages/**"}).text.split() == ["packages/api/a.py", "packages/web/b.ts"]


@pytest.mark.parametrize(
    ("tool", "arguments", "meant"),
    [
        ("read_file", {"path": "src/confg.py"}, "src/config.py"),
        ("read_file", {"path": "SRC/config.py"}, "src/config.py"),
        ("glob", {"pattern": "confg.py"}, "src/config.py"),
        ("glob", {"pattern": "srcs/*.py"}, "src"),
        ("grep", {"pattern": "x", "path": "srcs"}, "src"),
    ],
)
def test_a_mistyped_name_gets_the_nearest_unless_that_is_hidden(tools, workspace, tool, arguments, meant):
    write_files(workspace, {"src/config.py": ""})
    assert f"Did you mean {meant!r}?" in tools.call(tool, arguments).text
    with SyncSandbox(workspace, SandboxPolicy(allow_bash=False, filesystem={"hidden": [meant]})) as box:
        assert "Did you mean" not in box.call(tool, arguments).text
