"""The files and variables with which ssh and git inside use the lent keys. It blocks.

git's settings go in at its system level, so a repository inside can still choose not to sign.
"""

import os
from collections.abc import Callable, Sequence

from .._backends.plan import Boundary, Plan
from .._git import config
from .._git.config import Setting
from .._git.disk import Disk
from .._git.layout import Configuration, Layout, Repository
from .._guardrails.ssh import keys
from .._guardrails.ssh.keys import Key

_MAX_PUBLIC_KEY_BYTES = 64 << 10
_WHEN_TO_SIGN = ("commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated", "push.gpgsign")
_FALSE = ("false", "no", "off", "0", "")


def _folder(boundary: Boundary) -> str:
    return f"{boundary.scratch}/.sandbox/ssh"


def home_links(boundary: Boundary) -> dict[str, str]:
    """ssh reads this file by default and never writes it, so commands keep ~/.ssh/known_hosts for themselves."""
    return {".ssh/known_hosts2": f"{_folder(boundary)}/known_hosts"}


def read_public_key(path: str) -> bytes | None:
    return keys.from_text(Disk().read(path, _MAX_PUBLIC_KEY_BYTES) or b"")


def provision(
    boundary: Boundary, plan: Plan, lent: Sequence[Key], known_hosts: bytes, notify: Callable[[str], None]
) -> None:
    folder = _folder(boundary)
    environment = boundary.settings["environment"]
    key_file = f"{folder}/signing.pub"
    layout = Layout()
    repository = None if plan.in_image else layout.around(plan.origin or plan.workspace)
    persons = repository.configuration if repository else layout.configuration()
    signing_key, when_to_sign = _signing(persons, layout, lent, notify)

    git_settings = [
        Setting("include", None, "path", os.fsdecode(environment.get(b"GIT_CONFIG_SYSTEM", b"/etc/gitconfig"))),
        Setting("gpg", None, "format", "ssh"),
        Setting("user", None, "signingkey", key_file),
        *when_to_sign,
    ]
    if boundary.home is None:  # The home is the image's, and gets no link of ours.
        command = f"ssh -o 'GlobalKnownHostsFile=/etc/ssh/ssh_known_hosts {folder}/known_hosts'"
        git_settings.append(Setting("core", None, "sshcommand", command))
    if repository and _names_its_own_key(repository, layout):
        _override(environment, "user.signingkey", key_file)

    boundary.settings["directories"] += [os.path.dirname(folder), folder]
    boundary.settings["files"] |= {
        f"{folder}/known_hosts": known_hosts,
        f"{folder}/gitconfig": config.render(git_settings),
        key_file: keys.to_text(signing_key) + b"\n",
    }
    boundary.settings["ssh_agent"] = (f"{folder}/agent", f"{folder}/known_hosts")
    environment[b"SSH_AUTH_SOCK"] = os.fsencode(f"{folder}/agent")
    environment[b"GIT_CONFIG_SYSTEM"] = os.fsencode(f"{folder}/gitconfig")


def _signing(
    persons: Configuration, layout: Layout, lent: Sequence[Key], notify: Callable[[str], None]
) -> tuple[bytes, list[Setting]]:
    """The key that git signs with, and the settings that make it sign unasked.

    Those pass only with the person's own signing key, since a forge may not know any other.
    """
    last_settings = {each.key: each for each in persons.settings if each.key in _WHEN_TO_SIGN}
    when_to_sign = [each for each in last_settings.values() if each.value is None or each.value.lower() not in _FALSE]
    if persons.last("gpg.format") != "ssh":
        return lent[0].blob, []
    own_key = _named_key(persons.last("user.signingkey") or "", layout)
    if own_key is not None and any(key.blob == own_key for key in lent):
        return own_key, when_to_sign
    if own_key is not None and when_to_sign:
        notify(
            "git signs on the host with a key that is not lent, so commits made inside are unsigned. "
            f'The operator can add "{keys.fingerprint(own_key)}" to ssh_agent in the policy.'
        )
    return lent[0].blob, []


def _named_key(value: str, layout: Layout) -> bytes | None:
    """`user.signingkey` is a public key or a file. That may be the private key, which is never opened."""
    if literal := keys.from_text(os.fsencode(value.removeprefix("key::"))):
        return literal
    return read_public_key(layout.expand(value).removesuffix(".pub") + ".pub")


def _names_its_own_key(repository: Repository, layout: Layout) -> bool:
    """The repository's own setting goes in, wins over ours, and may name a file that only the host has."""
    users = layout.configuration(git_directory=repository.git_directory)
    own_settings = repository.configuration.settings[len(users.settings) :]
    return any(each.key == "user.signingkey" for each in own_settings)


def _override(environment: dict[bytes, bytes], key: str, value: str) -> None:
    """Set it above every file of git's, after what the variables set already."""
    count = environment.get(b"GIT_CONFIG_COUNT", b"")
    index = int(count) if count.isdigit() else 0
    environment[b"GIT_CONFIG_KEY_%d" % index] = key.encode()
    environment[b"GIT_CONFIG_VALUE_%d" % index] = os.fsencode(value)
    environment[b"GIT_CONFIG_COUNT"] = b"%d" % (index + 1)
