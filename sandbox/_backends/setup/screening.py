"""Takes what may be a credential out of a command line or an address. No I/O.

A token has no fixed form, so a word passes only if it reads as language and nothing before it calls it a credential.
"""

import re
from collections.abc import Callable
from typing import Any

from ..addresses import WITHHELD, without_credentials

_MAX_LENGTH = 4096  # No command in a setting is longer, and the patterns below need a bound.
_WORD = re.compile(r""""[^"]*"|'[^']*'|[^\s"']+""")
_RUN = re.compile(r"[A-Za-z0-9]+")
# A number, or words in one case or in camel case with perhaps a short number after them.
_LANGUAGE = re.compile(
    r"[0-9]{1,8}|[A-Z][a-z]|(?:[a-z]{1,24}|[A-Z]{1,15}|[a-z]{0,15}(?:[A-Z][a-z]{2,15}){1,5})[0-9]{0,3}"
    r"|k[38]s|e2e|i18n|l10n|a11y|(?:md|sha|b)[0-9]{1,3}sum|base64url"
)
# Such as `log4j`, `2FA` or `macOS`. One may be a name, but several in a word are a password cut up by punctuation.
_ABBREVIATION = re.compile(r"[a-z0-9]{1,6}|[A-Z0-9]{1,6}|[A-Za-z]{1,5}[A-Za-z0-9]")
_JOINED_ODDLY = re.compile(r"[A-Za-z0-9](?:[!#$%&^?~]{1,4}|@(?!latest))[A-Za-z0-9]")
# No name has a `!` in it, or three groups as a licence key does.
_NEVER_A_NAME = re.compile(r"[A-Za-z0-9]![A-Za-z0-9]|[A-Z0-9]{4,6}(?:-[A-Z0-9]{4,6}){2}")
_GIT_PLACEHOLDER = re.compile(r"%(?:[acg][A-Z]|x[0-9a-f]{2})(?![A-Za-z0-9])")
_VERSION = re.compile(r"[@=][~^]?[0-9]{1,4}(?:\.[0-9]{1,4}){1,2}(?:(?:a|b|rc)[0-9]{1,2})?")
# For most programs these flags mean something else, as in `mkdir -p`. `login` is that of Docker, Helm and others.
PASSWORD_FLAGS = {
    **dict.fromkeys(("mysql", "mysqldump", "mysqladmin", "mariadb", "mongo", "mongosh", "sshpass", "login"), "-p"),
    **dict.fromkeys(("redis-cli", "valkey-cli"), "-a"),
    **dict.fromkeys(("sqlcmd", "zip", "unzip"), "-P"),
}
_USER_WITH_PASSWORD = re.compile(r"(?:--(?:proxy-)?user=|-[A-Za-z]{0,6}[uU])[^\s:=]*:(?!\*)")
_CREDENTIAL = r"(?:token|secret|key|pass|passwd|password|passphrase|pwd|pat|auth|authorization|cookie|credentials?)"
_ANNOUNCES = re.compile(rf"(?i)-[\w-]*{_CREDENTIAL}|[\w-]*{_CREDENTIAL}[:=]|bearer|basic|-u|--(?:proxy-)?user=?")
_ASSIGNS = re.compile(rf"""(?i){_CREDENTIAL}\\?["']?\s*[:=]\s*(?=\S)""")
_VARIABLE = r"\$\w+|\$\{\w+\}|\{env:\w+\}"
_REFERENCE = re.compile(rf"""["']?(?:(?:Bearer|Basic|token) )?(?:{_VARIABLE})["']?""")


def is_reference(value: object) -> bool:
    """Whether this only names a variable. One with a default does not, since that may be the credential itself."""
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def screened(value: object) -> object:
    """A list is taken for a command's arguments."""
    if isinstance(value, str):
        return _screened_line(value)
    if isinstance(value, dict):
        return {screened(key): _Words(f"{key}=").screen(each, screened) for key, each in value.items()}
    if isinstance(value, list):
        words = _Words()
        return [words.screen(each, screened) for each in value]
    return value


class _Words:
    """Screens the words of one command in their order, since those before a word may say that it is a credential."""

    def __init__(self, previous: str = "") -> None:
        self._previous = previous[:_MAX_LENGTH]
        self._password_flags: tuple[str, ...] = ()

    def screen(self, word: Any, by_itself: Callable[[Any], object]) -> object:
        is_credential = self._is_credential(word)
        self._remember(word)
        return WITHHELD if is_credential else by_itself(word)

    def _is_credential(self, word: object) -> bool:
        if is_reference(word):
            return False
        if self._previous.endswith(":") and str(word).lower() in ("bearer", "basic"):
            return False  # The credential is the next word.
        if self._previous in self._password_flags or _ANNOUNCES.fullmatch(self._previous):
            return True
        if not isinstance(word, str) or not word.startswith(self._password_flags):
            return False
        attached = word[2:].removesuffix(")").removesuffix("*").removesuffix(":")  # A rule may end in `:*)`.
        return attached != "" and not is_reference(attached)

    def _remember(self, word: object) -> None:
        text = word[:_MAX_LENGTH] if isinstance(word, str) else ""
        sets_upstream = text == "-u" and self._previous in ("push", "branch")
        self._previous = "" if sets_upstream else text
        program = re.split(r"[/(!;&|^]", text)[-1]
        flag = PASSWORD_FLAGS.get(program)
        if flag and flag not in self._password_flags:
            self._password_flags += (flag,)


def _screened_line(line: str) -> str:
    if len(line) > _MAX_LENGTH:
        return WITHHELD
    # In a header, in JSON or in a connection string, there is no telling where the value ends.
    for assignment in _ASSIGNS.finditer(line):
        rest = line[assignment.end() :]
        is_in_address = "://" in line[: assignment.start()].rpartition(" ")[2]
        if not (is_in_address or is_reference(rest)):
            line = line[: assignment.end()] + WITHHELD
            break
    words = _Words()
    return _WORD.sub(lambda found: str(words.screen(found[0], _screened_word)), line)


def _screened_word(word: str) -> str:
    if word[0] in "\"'":
        return word[0] + _screened_line(word[1:-1]) + word[0]
    public = without_credentials(word)
    # An address is left with its host, which is no secret however it reads.
    without_host = re.sub(r"://[^/]*", "", public)
    has_password = re.search(r"\w:[^\s/@]+@\w", without_host) is not None and not word.startswith(("npm:", "jsr:"))
    is_assigned = _ASSIGNS.search(public) is not None and "://" in word
    if has_password or is_assigned or _USER_WITH_PASSWORD.match(word) or not reads_as_language(without_host):
        return WITHHELD
    return public


def reads_as_language(word: str) -> bool:
    """The word is judged whole, since each piece of a password may be short enough to look like a name."""
    if _NEVER_A_NAME.search(word):
        return False
    word = _VERSION.sub(" ", _GIT_PLACEHOLDER.sub(" ", word))
    others = [run for run in _RUN.findall(word) if not _LANGUAGE.fullmatch(run)]
    if not others:
        return True
    if len(others) > 1 or _JOINED_ODDLY.search(word):
        return False
    return _ABBREVIATION.fullmatch(others[0]) is not None
