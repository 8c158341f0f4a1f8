"""The files and settings that git's manual names."""

import subprocess

# From gitrepository-layout, gitrevisions and the pages of the commands that keep state. HEAD, the index, the
# configuration and packed-refs are left out, since garbage there only has the repository rebuilt.
FILES = """
    objects/info/packs objects/info/http-alternates objects/info/commit-graph
    objects/info/commit-graphs/commit-graph-chain
    objects/pack/multi-pack-index refs/heads/x refs/tags/x refs/remotes/x/x refs/notes/commits refs/replace/x
    refs/bisect/bad refs/worktree/x refs/rewritten/x refs/prefetch/x refs/original/x refs/namespaces/x/refs/heads/x
    refs/sandbox/held/x config.worktree branches/x remotes/x hooks/pre-commit hooks/post-checkout
    hooks/reference-transaction hooks/post-index-change sharedindex.x info/refs info/grafts info/exclude info/attributes
    info/sparse-checkout logs/HEAD logs/refs/heads/main shallow modules/x/config modules/x/HEAD worktrees/x/gitdir
    worktrees/x/locked worktrees/x/HEAD worktrees/x/commondir worktrees/x/config.worktree description
    git-daemon-export-ok gc.pid gc.log FETCH_HEAD ORIG_HEAD MERGE_HEAD MERGE_MSG MERGE_MODE MERGE_RR MERGE_AUTOSTASH
    SQUASH_MSG COMMIT_EDITMSG TAG_EDITMSG NOTES_EDITMSG EDIT_DESCRIPTION CHERRY_PICK_HEAD REVERT_HEAD REBASE_HEAD
    AUTO_MERGE BISECT_HEAD BISECT_START BISECT_LOG BISECT_NAMES BISECT_TERMS BISECT_RUN BISECT_EXPECTED_REV
    BISECT_ANCESTORS_OK NOTES_MERGE_PARTIAL NOTES_MERGE_REF rr-cache/x/postimage rebase-merge/gpg_sign_opt
    rebase-merge/patch rebase-merge/update-refs rebase-merge/git-rebase-todo.backup rebase-merge/onto
    lost-found/commit/x
    lfs/objects/aa/bb/x lfs/tmp/x annex/x fsmonitor--daemon.ipc commondir
""".split()  # noqa: SIM905
MAY_COME_OUT = {
    *("ORIG_HEAD", "MERGE_HEAD", "MERGE_MSG", "MERGE_MODE", "MERGE_AUTOSTASH", "SQUASH_MSG"),
    *("CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "rebase-merge/onto"),
}


def settings():
    """As the git on PATH lists them, with `x` for each name that the user chooses."""
    listed = subprocess.run(["git", "help", "--config"], capture_output=True, text=True, check=True).stdout
    keys = (line.replace("*", "x") for line in listed.splitlines() if "." in line and " " not in line)
    return [".".join("x" if "<" in part else part for part in key.split(".")) for key in keys]


def as_text(key, value):
    section, *middle, name = key.split(".")
    heading = f'{section} "{".".join(middle)}"' if middle else section
    return f"[{heading}]\n{name.replace('_', '-')} = {value}\n"
