"""The settings of git that make it run nothing. All that is not listed counts as harmful. No I/O."""

import re
from collections.abc import Callable

from .._git import config
from .._git.config import Setting

_MAX_CONFIG_BYTES = 4 << 20  # A command chooses the file's size, and it is parsed between two commands.
_HARMLESS_BY_SECTION = {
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
_HARMLESS = {f"{section}.{name}" for section, names in _HARMLESS_BY_SECTION.items() for name in names.split()}
_HARMLESS_SECTIONS = ("advice", "color")
# Only these may change in the person's own repository. The others could send their work or a secret elsewhere, or
# change who their commits are by, and so pass only in a repository that a sandbox made.
_ALLOWED_IN_PERSONS_REPOSITORY = re.compile(r"branch\.\*\.(?!pushremote).*|submodule\..*|lfs\..*|(advice|color)\..*")
# A change to one of these would spoil a repository that exists.
_ONLY_AT_CREATION = {"core.bare", "extensions.objectformat", "extensions.refstorage"}
_FORMAT_VERSION = Setting("core", None, "repositoryformatversion", "1")
_ADDRESS_NAMES = ("url", "pushurl", "remote", "pushremote", "pushdefault", "defaultremote")
# Any other address could name a transport helper, which is a program, or pass an option to ssh.
_NETWORK_ADDRESS = re.compile(r"(?!.*::)((https?|ssh|git)://[^-].*|\w[\w.@-]*:(?!//).+)")
_LOCAL_ADDRESS = re.compile(r"(?:file://(?=/))?([\w./][^:%]*)")
_REMOTE_NAME = re.compile(r"\.|[\w-]+")
_COMMENT = re.compile(rb"(?m)^[ \t]*([#;][^\r\n]*)")

# It is asked about each path that a setting names, since git obeys the repository that it finds there.
IsSafePlace = Callable[[Setting, str], bool]


def is_harmless_setting(setting: Setting, is_new_repository: bool, is_safe_place: IsSafePlace) -> bool:
    """Whether a command may make this setting. A new repository is one that a sandbox made."""
    kind = setting.kind
    value = setting.value or ""
    if _has_control_characters(value + (setting.subsection or "")):
        return False
    if kind == "core.worktree":
        return is_safe_place(setting, value)
    if kind == _FORMAT_VERSION.kind:
        return value in ("0", "1")
    if not is_new_repository:
        if not _ALLOWED_IN_PERSONS_REPOSITORY.fullmatch(kind):
            return False
        if kind == "branch.*.remote":  # git would also take an address here, and push the person's work to it.
            return _REMOTE_NAME.fullmatch(value) is not None
    if kind in _HARMLESS:
        return setting.name not in _ADDRESS_NAMES or _is_harmless_address(setting, value, is_safe_place)
    return setting.section in _HARMLESS_SECTIONS or (is_new_repository and kind in _ONLY_AT_CREATION)


def _has_control_characters(text: str) -> bool:
    """git prints settings, so these could drive the person's terminal."""
    return not text.replace("\n", "").replace("\t", "").isprintable()


def _is_harmless_address(setting: Setting, address: str, is_safe_place: IsSafePlace) -> bool:
    if _NETWORK_ADDRESS.fullmatch(address):
        return True
    local = _LOCAL_ADDRESS.fullmatch(address)
    return local is not None and is_safe_place(setting, local[1])


def _may_be_removed(setting: Setting, is_new_repository: bool, is_safe_place: IsSafePlace) -> bool:
    """A setting that a command could not make is the person's, and may be what keeps something from running."""
    if is_new_repository and setting.name in _ADDRESS_NAMES:
        return True
    return is_harmless_setting(setting, is_new_repository, is_safe_place)


def harmless_part(old: bytes | None, new: bytes, is_new_repository: bool, is_safe_place: IsSafePlace) -> bytes | None:
    """Returns `new` if all its changes are harmless, or else `old` with those that are."""
    if len(new) > _MAX_CONFIG_BYTES or b"\0" in new:
        return old
    old_content = old or b""
    try:
        old_settings = config.by_key(config.parse(old_content))
        new_settings = config.by_key(config.parse(new))
    except ValueError:
        return old
    if _FORMAT_VERSION.key in old_settings and _FORMAT_VERSION.key not in new_settings:
        return old  # The file was overwritten whole, which git never does.

    changes = config.changes(old_settings, new_settings)
    harmless = {}
    for key, settings in changes.items():
        if not all(is_harmless_setting(setting, is_new_repository, is_safe_place) for setting in settings):
            continue
        if all(_may_be_removed(setting, is_new_repository, is_safe_place) for setting in old_settings.get(key, ())):
            harmless[key] = settings
    keeps_comments = set(_COMMENT.findall(old_content)) <= set(_COMMENT.findall(new))
    if len(harmless) == len(changes) and keeps_comments:
        return new
    if not harmless:
        return old
    return config.with_values(old_content, harmless)
