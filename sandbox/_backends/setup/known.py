"""The values of the person's own credentials, which are taken out of the set-up wherever they stand.

`credentials` needs a token to give itself away. A bare one in a sentence does not, since it looks like a hash. But most
tokens that a person writes down are also in a variable, a login or a server's settings, and those can be found exactly.

A value that is an ordinary word is not among them. To replace each `postgres` would spoil a skill, and would show
by the gaps what the password is.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from ..._policy.model import SandboxPolicy
from . import credentials
from .host import Host
from .screening import reads_as_language

Pair = tuple[str, str]  # A name and its value.

# By their paths from the home. Each holds names with values, or addresses with passwords.
_LOGINS = (
    *(".claude/.credentials.json", ".codex/auth.json", ".gemini/oauth_creds.json", ".gemini/.env"),
    *(".local/share/opencode/auth.json", ".env", ".config/gh/hosts.yml", ".config/glab-cli/config.yml"),
    *(".git-credentials", ".config/git/credentials", ".netrc", ".npmrc", ".pypirc", ".cargo/credentials.toml"),
    *(".aws/credentials", ".docker/config.json"),
)
_BARE_LOGINS = (".cache/huggingface/token", ".vault-token")  # Each holds nothing but its token.
_MAX_LOGIN_BYTES = 1 << 16
_MAX_VALUES = 1000
_MIN_LENGTH = 6
_MAX_LENGTH = 8192
_UNIQUE_LENGTH = 16  # A shorter value could be part of a longer word by chance, so it must stand alone.

# A name that ends so holds a credential, however its value reads.
_SURE_NAME = re.compile(r"(?i)(?:token|secret|passw(?:or)?d|passphrase|[_-](?:pass|pwd)|api[_-]?key|authorization)$")
# One that has such a word may, as CACHE_KEY or TOKEN_MODEL show. Its value must also look generated.
_LIKELY_NAME = re.compile(
    r"(?i)token|secret|passw|credential|cookie|key(?![a-z])|(?<![a-z])(?:auth|pat|access|refresh)(?![a-z])"
)
_SCHEME = re.compile(r"(?i)^(?:bearer|basic|token) +")
_WORDS_OR_NUMBER = re.compile(r"[A-Za-z]+(?:[ _.-][A-Za-z]+)*|[0-9]+")
# A reference, a placeholder or the name of a variable.
_STANDS_FOR_ANOTHER = re.compile(r"\$\w+|\$?\{.*\}|<.*>|[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+")
_PASSWORD_IN_ADDRESS = re.compile(r"://[^\s/:@]*+:([^\s/@]++)@")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?:([\w-]++)["']?[ \t]*+[:=]|(password)[ \t])[ \t]*+(?="([^"\n]*+)"|'([^'\n]*+)'|(\S++))"""
)


class Known:
    def __init__(self, values: Iterable[str]) -> None:
        self._values = list(dict.fromkeys(values))[:_MAX_VALUES]
        # A file is searched as Latin-1, whatever its encoding is.
        in_files = [value.encode(errors="replace").decode("latin-1") for value in self._values]
        self._spellings = {*self._values, *in_files}
        self.digest = hashlib.sha256(ascii(sorted(self._values)).encode()).hexdigest()

    def replaced(self, text: str) -> str:
        return credentials.replaced(text, self._spans)

    def replaced_within(self, value: Any) -> Any:
        """In each string of a setting's value. A table of rules has its patterns as keys."""
        if isinstance(value, dict):
            return {self.replaced_within(key): self.replaced_within(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.replaced_within(each) for each in value]
        return self.replaced(value) if isinstance(value, str) else value

    def _spans(self, text: str) -> list[credentials.Span]:
        spans = []
        for value in self._spellings:
            if value not in text:
                continue
            pattern = re.escape(value)
            if len(value) < _UNIQUE_LENGTH:
                pattern = f"(?<![A-Za-z0-9]){pattern}(?![A-Za-z0-9])"
            spans += [match.span() for match in re.finditer(pattern, text)]
        return sorted(spans)


def known_credentials(host: Host, policy: SandboxPolicy, settings: Iterable[object]) -> Known:
    """`settings` are the agent's own files, parsed and whole. It blocks."""
    if not policy.filesystem.setup.from_host:
        return Known(())
    pairs = [*os.environ.items(), *_in_logins(host)]
    for table in settings:
        pairs += _in_settings(table)
    # Commands have these anyway, and a rule that denies their use must still match.
    names = os.environ if policy.inherit_env else policy.env_allowlist
    given = {*policy.env.values(), *(os.environ.get(name) for name in names)}
    return Known(value for name, text in pairs for value in _credentials_in(name, text) if value not in given)


def _in_logins(host: Host) -> Iterator[Pair]:
    for path in _BARE_LOGINS:
        yield "token", host.login(path, _MAX_LOGIN_BYTES)
    for path in _LOGINS:
        for line in host.login(path, _MAX_LOGIN_BYTES).splitlines():
            yield "", line  # It may be an address with a password.
            for found in _ASSIGNMENT.finditer(line):
                yield found[1] or found[2], found[3] or found[4] or found[5] or ""


def _in_settings(table: object) -> Iterator[Pair]:
    """It goes round by a list, since a file may nest deeper than Python's stack."""
    waiting: list[tuple[object, object]] = [("", table)]
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, dict):
            waiting += value.items()
        elif isinstance(value, list):
            waiting += [("", each) for each in value]
        elif isinstance(value, str):
            yield str(name), value


def _credentials_in(name: str, text: str) -> Iterator[str]:
    if not _MIN_LENGTH <= len(text) <= _MAX_LENGTH:
        return
    is_address = "://" in text
    if is_address:
        for password in _PASSWORD_IN_ADDRESS.findall(text):
            yield from filter(_is_distinctive, (password, unquote(password)))
    value = _SCHEME.sub("", text.strip())
    is_likely = not is_address and _LIKELY_NAME.search(name) and credentials.looks_generated(value)
    if (is_likely or _SURE_NAME.search(name)) and _is_distinctive(value):
        yield value


def _is_distinctive(value: str) -> bool:
    """A word, a small number, a reference or a path has other uses in a text."""
    if len(value) < _MIN_LENGTH or _STANDS_FOR_ANOTHER.fullmatch(value):
        return False
    if len(value) < _UNIQUE_LENGTH and _WORDS_OR_NUMBER.fullmatch(value) and reads_as_language(value):
        return False
    return not (value.startswith(("/", "~/")) and os.path.lexists(os.path.expanduser(value)))
