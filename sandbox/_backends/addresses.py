"""Takes the credentials out of the addresses in a user's settings.

A password or a query is known by its place. A token in a path is not, so only parts that read as words may pass.
"""

import re
from urllib.parse import unquote

# A part is replaced rather than its address dropped, since a tool with no address would ask the public registry
# for a private package's name.
WITHHELD = "withheld-from-sandbox"

# An address ends at a space, or where the next entry of one of Go's lists begins.
_ADDRESS = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]{0,30}://)(?P<rest>\S*?)(?=$|\s|[,|](?:\w+://|direct|off))", re.I)
_HOST = re.compile(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::[0-9]+)?")
_WORD = re.compile(r"(?:[A-Z]+|[a-z]*(?:[A-Z][a-z]*){0,3})[0-9]{0,3}|[0-9]{1,10}")
_LONGEST_WORD = 15  # generated tokens have 16 characters or more
_CREDENTIAL_WORDS = {"token", "secret", "key", "password"}
_VARIABLE = re.compile(r"\$\{\w+\}")


def without_credentials(text: str) -> str:
    """`text` is one setting's value, with any number of addresses in it."""
    return _ADDRESS.sub(_public_form, text)


def addresses_in(text: str) -> list[str]:
    return [found[0] for found in _ADDRESS.finditer(text)]


def _public_form(address: re.Match[str]) -> str:
    scheme = address["scheme"]
    user, rest = _split_user(address["rest"])
    host, slash, path = re.split("[?#]", rest)[0].partition("/")
    if scheme == "ssh://" and user and _is_words(user):  # the account to log in to, such as `git`
        host = f"{user}@{host}"

    parts = []
    previous = ""
    for part in path.split("/"):
        is_announced = previous.lower() in ("t", *_CREDENTIAL_WORDS)  # anaconda.org has /t/TOKEN/
        parts.append(part if _is_words(part) and not is_announced else WITHHELD)
        previous = part
    return scheme + host + slash + "/".join(parts)


def _split_user(address: str) -> tuple[str, str]:
    """The user and the password, and what follows them. People paste passwords with a '/' in them unescaped."""
    authority = address.partition("/")[0]
    if "@" in authority:
        end = authority.rindex("@")
    elif _HOST.fullmatch(authority) and ("." in authority or "/@" in address):
        end = -1  # any '@' belongs to the path, as in npm's scopes
    else:
        end = address.rfind("@")
    return address[: max(end, 0)], address[end + 1 :]


def _is_words(part: str) -> bool:
    if _VARIABLE.fullmatch(part):
        return True
    return all(
        len(word) <= _LONGEST_WORD and _WORD.fullmatch(word) and word.lower() not in _CREDENTIAL_WORDS
        for word in re.split(r"[-_.+@~ ]", unquote(part))
    )
