"""The settings of git that make it run nothing. All that is not listed counts as harmful. No I/O."""

import re
from collections.abc import Callable

from .._git import config
from .._git.config import Setting

MAX_CONFIG_BYTES = 4 << 20
_SECTIONS = {
    "core": "filemode logallrefupdates ignorecase precomposeunicode symlinks autocrlf eol safecrlf quotepath abbrev"
    " sparsecheckout sparsecheckoutcone longpaths whitespace commentchar compression preloadindex untrackedcache"
    " trustctime commitgraph",
    "user": "name email useconfigonly",
    "author": "name email",
    "committer": "name email",
    "init": "defaultbranch",
    "commit": "gpgsign verbose cleanup status",
    "tag": "gpgsign sort",
    "remote": "pushdefault",
    "remote.*": "url pushurl fetch push tagopt promisor partialclonefilter mirror prune prunetags gh-resolved",
    "branch": "autosetupmerge autosetuprebase sort",
    "branch.*": "remote pushremote merge rebase description vscode-merge-base gh-merge-base",
    "checkout": "defaultremote guess",
    "pull": "rebase ff",
    "push": "default autosetupremote followtags",
    "fetch": "prune prunetags",
    "merge": "ff conflictstyle renames renamelimit log stat autostash",
    "rebase": "autostash autosquash updaterefs stat",
    "rerere": "enabled autoupdate",
    "diff": "algorithm renames renamelimit context noprefix mnemonicprefix colormoved",
    "log": "date decorate follow abbrevcommit",
    "status": "short branch showstash",
    "gc": "auto autodetach",
    "maintenance": "auto",
    "index": "sparse version",
    "extensions": "worktreeconfig",
    "submodule": "active",
    "submodule.*": "url active branch",
    "lfs": "repositoryformatversion",
}
_ALWAYS = {f"{section}.{name}" for section, names in _SECTIONS.items() for name in names.split()}
# The others could send the person's work or a secret elsewhere, or change who their commits are by. So they pass only
# in a repository that a sandbox made.
_IN_THE_PERSONS = re.compile(r"branch\.\*\.(?!pushremote).*|submodule\..*|lfs\..*|(advice|color)\..*")
# A change to one of these would spoil a repository that exists.
_AT_CREATION = {"core.bare", "extensions.objectformat", "extensions.refstorage"}
_FORMAT = Setting("core", None, "repositoryformatversion", "1")
_PLACES = ("url", "pushurl", "remote", "pushremote", "pushdefault", "defaultremote")
# Anything else could name a transport helper, which is a program.
_NETWORK = re.compile(r"(?!.*::)((https?|ssh|git)://[^-].*|\w[\w.@-]*:(?!//).+)")
_LOCAL = re.compile(r"(?:file://(?=/))?([\w./][^:%]*)")
_COMMENT = re.compile(rb"(?m)^[ \t]*([#;][^\r\n]*)")

IsSafePlace = Callable[[Setting, str], bool]


def is_inert(setting: Setting, is_new_repository: bool, is_safe_place: IsSafePlace) -> bool:
    """`is_safe_place` is asked about each path, since git obeys the repository that it finds there."""
    kind, value = setting.kind, setting.value or ""
    if not (value + (setting.subsection or "")).replace("\n", "").replace("\t", "").isprintable():
        return False
    if kind == "core.worktree":
        return is_safe_place(setting, value)
    if kind == _FORMAT.kind:
        return value in ("0", "1")
    if not is_new_repository and not _IN_THE_PERSONS.fullmatch(kind):
        return False
    if not is_new_repository and kind == "branch.*.remote":  # A remote's name, and not an address.
        return bool(re.fullmatch(r"\.|[\w-]+", value))
    if kind in _ALWAYS and setting.name in _PLACES:
        local = _LOCAL.fullmatch(value)
        return bool(_NETWORK.fullmatch(value) or (local and is_safe_place(setting, local[1])))
    return kind in _ALWAYS or setting.section in ("advice", "color") or (is_new_repository and kind in _AT_CREATION)


def _may_go(setting: Setting, is_new_repository: bool, is_safe_place: IsSafePlace) -> bool:
    is_an_address = is_new_repository and setting.name in _PLACES
    return is_an_address or is_inert(setting, is_new_repository, is_safe_place)


def harmless_part(before: bytes | None, now: bytes, is_new: bool, is_safe_place: IsSafePlace) -> bytes | None:
    """`now` if only inert keys differ from `before`, or else `before` with those of its changes that are inert."""
    try:
        if len(now) > MAX_CONFIG_BYTES or b"\0" in now:
            return before
        old, new = config.by_key(config.parse(before or b"")), config.by_key(config.parse(now))
    except ValueError:
        return before
    if _FORMAT.key in old and _FORMAT.key not in new:  # overwritten, which git never does
        return before
    changed = config.changes(old, new)
    inert = {
        key: settings
        for key, settings in changed.items()
        if all(is_inert(each, is_new, is_safe_place) for each in settings)
        and all(_may_go(each, is_new, is_safe_place) for each in old.get(key, ()))
    }
    keeps_comments = set(_COMMENT.findall(before or b"")) <= set(_COMMENT.findall(now))
    if len(inert) == len(changed) and keeps_comments:
        return now
    return config.with_values(before or b"", inert) if inert else before
