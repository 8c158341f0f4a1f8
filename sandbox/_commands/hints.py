"""When a command seems to have run into the policy, say which setting, so that a model stops retrying."""

import os
import re
import shutil

from .._backends.addresses import WITHHELD
from .._backends.capabilities import Capabilities
from .._backends.plan import Plan
from .._base.results import RunResult
from .._policy.model import SandboxPolicy
from .._workspace.rules import PathRules
from .limits import SCRATCH_ADVICE

_LOOKED_AT = 4000  # characters at the end of each stream
_NO_NETWORK = re.compile(
    r"could not resolve|name resolution|name or service not known|network is unreachable|bad address|eai_again"
    r"|enotfound|enetunreach|dns error|no such host"
    r"|failed to connect to (?!localhost|127\.|::1)\S+ port|temporary failure resolving",
    re.IGNORECASE,
)
_NO_SOCKET = re.compile(r"operation not permitted|eperm", re.IGNORECASE)
_NO_WRITE = re.compile(r"read-only file system|resource busy|erofs|ebusy", re.IGNORECASE)
_NO_ACCESS = re.compile(r"permission denied|eacces", re.IGNORECASE)
_METADATA = re.compile(r"chmod|chown|utime|permissions|ownership|times\b", re.IGNORECASE)
_NAME = re.compile(r"""[^\s'"`:,\u2018\u2019]{1,300}""")
_MAX_NAMES, _MAX_LEVELS = 100, 8
_GIT_LEFT_A_FILE = re.compile(r"(?:error|warning): unable to (?:unlink|create file)")
_NOT_SIGNED = re.compile(r"gpg failed to sign|Couldn't load public key|cannot run (?:gpg|ssh-keygen)")
_NOT_FOUND = re.compile(r"([^\s:]{1,300}): (?:command not found|not found|No such file or directory|Permission denied)")
_WORKTREE = re.compile(r"not a git repository: (/[^\n]{1,500}?/\.git)/(worktrees|modules)/")
_NO_REPOSITORY = re.compile(r"gitfile does not point to a valid repository")  # Newer releases do not name it.
_MOUNT_POINT = re.compile(r"resource busy|ebusy", re.IGNORECASE)


def hints(result: RunResult, policy: SandboxPolicy, can: Capabilities, plan: Plan) -> list[str]:
    if not can.confines:
        return []
    output = result.stderr[-_LOOKED_AT:] + (result.stdout[-_LOOKED_AT:] if result.exit_code else "")
    found = []
    refused = _lines(output, _NO_SOCKET)
    if any(map(_METADATA.search, refused)):
        refused = [line for line in refused if not (_METADATA.search(line) or line.endswith("'"))]
    allow = "pass --allow-host HOST, or list it in `network`" if plan.is_joinable else "list the host in `network`"
    if policy.network == "none":
        if can.shares_hosts_view and (_NO_NETWORK.search(output) or refused):
            found.append(
                'The policy has network = "none", and under Landlock no socket can be opened, not even on loopback. '
                "Retrying will not help; the operator can install bubblewrap or change `network`."
            )
        elif _NO_NETWORK.search(output):
            reachable = "loopback and the sandbox's own services work" if plan.membership else "loopback works"
            found.append(
                f'The policy has network = "none": only {reachable}. Retrying will not help; the operator can {allow}.'
            )
    elif policy.network != "open" and not result.notices and _NO_NETWORK.search(output):
        found.append(
            "The policy's `network` is an allow-list: only its names resolve, and no address can be dialled "
            f"but through $HTTPS_PROXY. The operator can {allow}."
        )
    if can.shares_hosts_view and "SemLock" in output:
        found.append('Under Landlock, semaphores need filesystem.writable = ["/dev/shm"]. Use threads, or one process.')
    cannot_read = _NO_ACCESS.search(output)
    hides = policy.filesystem.hidden or policy.filesystem.hidden_if_untracked
    if hides and (name := _hidden_name(_lines(output, _NO_WRITE) + _lines(output, _NO_ACCESS), policy)):
        found.append(
            f"{name!r} is hidden (filesystem.hidden), so it cannot be read, written or removed. Do without it. "
            "If it is hidden_if_untracked, the operator can show it with --readable PATH."
        )
    elif plan.is_whole_machine and not policy.read_only:
        pass  # What cannot be written there cannot be under `docker run` either, and no setting changes it.
    elif can.shadows and not policy.read_only and _MOUNT_POINT.search(output):
        found.append(
            "A protected file or folder (filesystem.protected, filesystem.unprotect) cannot be removed or replaced. "
            "If that is the cause, write the file in place, and the change waits for the person's review."
        )
    elif _NO_WRITE.search(output) or (cannot_read and can.shares_hosts_view):
        found.append(
            "The policy has read_only = true: only $TMPDIR and $HOME can be written."
            if policy.read_only
            else "The policy lets commands write only the workspace, $TMPDIR and $HOME (filesystem.writable, "
            "filesystem.readable), and not the protected paths that are mounted read-only "
            "(filesystem.protected, filesystem.unprotect). If that is the cause, retrying will not help; "
            "the operator can pass --writable PATH or --readable PATH."
        )
    elif cannot_read and hides:
        found.append("The policy hides some paths (filesystem.hidden), and they cannot be read or written.")
    has_scratch_space = can.mounts and not plan.is_whole_machine
    if has_scratch_space and "No space left on device" in output and not result.notices:
        found.append(f"If the workspace's disk has room, it was /tmp or the home that was full. {SCRATCH_ADVICE}")
    if plan.overlay and "Invalid cross-device link" in output:
        found.append(
            "In this private view, a directory that was there at the start can be moved only by copying, as `mv` does. "
            "The operator can set filesystem.overlay = false."
        )
    if WITHHELD in output:
        found.append(
            f"A part of the registry's address may be a token, so {WITHHELD!r} stands in its place. The operator can "
            "give the whole address in `env` or filesystem.home_files, or keep the token outside with `secrets`."
        )
    if policy.ssh_agent and "Host key verification failed" in output and not result.notices:
        found.append(
            "The person's known_hosts has no such key for this host. They can connect to it once outside. "
            "If their file is hashed, the allow-list must name the host in full."
        )
    if _NOT_SIGNED.search(output) and not policy.ssh_agent:
        found.append(
            "git wants to sign, and no key enters the sandbox. "
            "Use `git -c commit.gpgsign=false commit`, and have the person sign later, or lend a key with `ssh_agent`."
        )
    if result.exit_code in (126, 127) and not can.container and (missing := _NOT_FOUND.search(output)):
        found += _outside(missing[1])
    if worktree := _WORKTREE.search(output):
        found.append(
            f"This checkout's repository is outside the workspace. The operator can add {worktree[1]!r} to "
            f"filesystem.writable (or pass --repository {worktree[1]}), after checking that it is the right one."
        )
    elif _NO_REPOSITORY.search(output):
        found.append("This checkout's repository is outside the workspace. The operator can pass --repository DIR.")
    elif "not a git repository (or any" in output and not plan.in_image and (top := _repository_above(plan.workspace)):
        found.append(
            f"The workspace is a subfolder of a repository. The operator can pass --repository {top}, or add that to "
            "filesystem.readable and its .git to filesystem.writable."
        )
    elif _GIT_LEFT_A_FILE.search(output):
        found.append(
            "git could not change a file that is read-only here, so the tree is not as git says. See `git status`."
        )
    return found


def _outside(program: str) -> list[str]:
    """Only for what is on the host's PATH, so that a command cannot ask whether any other file exists."""
    if (path := shutil.which(os.path.basename(program))) is None:
        return []
    folder = os.path.dirname(os.path.realpath(path))
    return [
        f"The host has {path}, but it or a part of it is out of the sandbox's sight. The operator can pass "
        f"--readable with its installation, such as {folder}, or add that to filesystem.readable."
    ]


def _repository_above(directory: str) -> str | None:
    while directory != "/":
        if os.path.lexists(f"{(directory := os.path.dirname(directory))}/.git"):
            return directory
    return None


def _lines(output: str, complaint: re.Pattern[str]) -> list[str]:
    return [line for line in output.splitlines() if complaint.search(line)] if complaint.search(output) else []


def _hidden_name(complaints: list[str], policy: SandboxPolicy) -> str | None:
    if not complaints:
        return None
    rules = PathRules(policy.filesystem)
    names: list[str] = _NAME.findall(" ".join(complaints))
    for name in list(dict.fromkeys(names))[:_MAX_NAMES]:
        # The name may be absolute, or start from another directory.
        parts = [part for part in name.split("/") if part not in ("", ".", "..")][-_MAX_LEVELS:]
        if any(rules.is_hidden("/".join(parts[start:]), False) for start in range(len(parts))):
            return name
    return None
