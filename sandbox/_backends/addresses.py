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
# A word in capitals, in lower case or in camel case, perhaps with a short number after it; or a number.
_WORD = re.compile(r"(?:[A-Z]+|[a-z]*(?:[A-Z][a-z]*){0,3})[0-9]{0,3}|[0-9]{1,10}")
_LONGEST_WORD = 15  # Generated tokens have 16 characters or more.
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
    without_query = re.split("[?#]", rest)[0]
    host, slash, path = without_query.partition("/")
    if scheme == "ssh://" and user and _is_words(user):
        host = f"{user}@{host}"  # This is the account to log in to, such as `git`.
    return scheme + host + slash + _public_path(path)


def _public_path(path: str) -> str:
    parts = []
    previous = ""
    for part in path.split("/"):
        # A token may read as a word, but the part before it can give it away. anaconda.org has /t/TOKEN/.
        follows_a_credential_word = previous.lower() in ("t", *_CREDENTIAL_WORDS)
        if _is_words(part) and not follows_a_credential_word:
            parts.append(part)
        else:
            parts.append(WITHHELD)
        previous = part
    return "/".join(parts)


def _split_user(address: str) -> tuple[str, str]:
    """The user with any password, and what follows them. The first is empty if the address has no user."""
    authority = address.partition("/")[0]
    if "@" in authority:
        at = authority.rindex("@")
        return address[:at], address[at + 1 :]
    if _HOST.fullmatch(authority) and ("." in authority or "/@" in address):
        return "", address  # Any '@' belongs to the path, as in npm's scopes.
    # People paste passwords with an unescaped '/' in them, so all before the last '@' may be secret.
    user, _, rest = address.rpartition("@")
    return user, rest


def _is_words(part: str) -> bool:
    if _VARIABLE.fullmatch(part):
        return True
    words = re.split(r"[-_.+@~ ]", unquote(part))
    return all(_is_harmless_word(word) for word in words)


def _is_harmless_word(word: str) -> bool:
    if len(word) > _LONGEST_WORD or word.lower() in _CREDENTIAL_WORDS:
        return False
    return _WORD.fullmatch(word) is not None
