"""Takes what may be a credential out of a command line or an address. No I/O.

A token has no fixed form, so a word passes only if it reads as language and nothing before it calls it a credential.
"""

import re

from ..addresses import WITHHELD, without_credentials

_MAX_LENGTH = 4096  # No command in a setting is longer, and the patterns below need a bound.
_WORD = re.compile(r""""[^"]*"|'[^']*'|[^\s"']+""")
_RUN = re.compile(r"[A-Za-z0-9]+")
# A short name such as `k8s`, a number, or words in one case or in camel case with perhaps a short number after them.
_READABLE = re.compile(r"\w{1,6}|[0-9]{1,8}|(?:[a-z]{1,24}|[A-Z]{1,15}|[a-z]{0,15}(?:[A-Z][a-z]{2,15}){1,5})[0-9]{0,3}")
_CREDENTIAL = r"(?:token|secret|key|pass|passwd|password|passphrase|pwd|pat|auth|authorization|cookie|credentials?)"
_ANNOUNCES = re.compile(rf"(?i)-[\w-]*{_CREDENTIAL}|[\w-]*{_CREDENTIAL}[:=]|bearer|basic|-u|--user")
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
        return {key: _screened_after(f"{key}=", each) for key, each in value.items()}
    if isinstance(value, list):
        return [_screened_after(previous, each) for previous, each in zip(["", *value], value, strict=False)]
    return value


def _screened_after(previous: object, value: object) -> object:
    if isinstance(previous, str) and _ANNOUNCES.fullmatch(previous[:_MAX_LENGTH]) and not is_reference(value):
        return WITHHELD
    return screened(value)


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
    previous = ""

    def replace(found: re.Match[str]) -> str:
        nonlocal previous
        word = found[0]
        is_announced = _ANNOUNCES.fullmatch(previous) is not None
        previous = word
        if is_announced and not (is_reference(word) or _ANNOUNCES.fullmatch(word)):
            return WITHHELD
        return _screened_word(word)

    return _WORD.sub(replace, line)


def _screened_word(word: str) -> str:
    if word[0] in "\"'":
        return word[0] + _screened_line(word[1:-1]) + word[0]
    public = without_credentials(word)
    # An address is left with its host, which is no secret however it reads.
    without_host = re.sub(r"://[^/]*", "", public)
    has_password = re.search(r"\w:[^\s/@]+@\w", without_host) is not None and not word.startswith(("npm:", "jsr:"))
    is_assigned = _ASSIGNS.search(public) is not None and "://" in word
    if has_password or is_assigned or not all(_READABLE.fullmatch(run) for run in _RUN.findall(without_host)):
        return WITHHELD
    return public
