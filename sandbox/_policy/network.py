"""The settings of a policy that concern the network: destinations, a proxy and secrets."""

import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from .._base.units import Duration
from .denials import parse_entry
from .destinations import parse_destination
from .sections import HomePath, Section, Text, VariableName

MAX_SECRET_CHARACTERS = 64 << 10  # A private key with its certificates is a tenth of this.
# As in a shell. A program's files often move with a variable of its own.
LEADING_VARIABLE = re.compile(r"\$\{(?P<variable>\w+):-(?P<default>[~/][^}]*)\}", re.ASCII)
_PROXY_URL = re.compile(r"http://(?:[^/?#\[\]\s]*@)?(?P<authority>[^/?#@*\s]+)/?")
_PLACE_IN_REQUEST = re.compile(r"path|query:[\w.~-]+|header:[\w-]+", re.ASCII)
# Only printable ASCII may stand around the value, since a line break would start another header.
_HEADER_TEMPLATE = re.compile(r"[A-Za-z0-9_-]+:[ -~]*\{value\}[ -~]*")


def _check_destination(entry: str) -> str:
    parse_destination(entry)
    return entry


def _check_entry(entry: str) -> str:
    parse_entry(entry)
    return entry


def _check_proxy_address(url: str) -> str:
    if not _is_proxy_address(url):
        # The message does not quote the address, which may hold a password.
        raise ValueError(
            "is not the address of a proxy; write it as 'http://proxy.example.com:3128', "
            "and percent-encode any of '/?#[]' in a password"
        )
    return url


def _is_proxy_address(url: str) -> bool:
    found = _PROXY_URL.fullmatch(url)
    if found is None:
        return False
    try:
        parse_destination(found["authority"])
        # The proxy reads the port in this way, which must not fail once the sandbox is open.
        _ = urlsplit(url).port
    except ValueError:
        return False
    return True


def _check_place(place: str) -> str:
    if not _PLACE_IN_REQUEST.fullmatch(place):
        raise ValueError(f"{place!r} is no place in a request; write 'query:NAME', 'header:NAME' or 'path'")
    return place


def _check_source_file(path: str) -> str:
    # A relative path would usually lie in the workspace.
    if path and not (path.startswith(("/", "~")) or LEADING_VARIABLE.match(path)):
        raise ValueError(f"{path!r} is no whole path; start it with '/', '~/' or '${{VARIABLE:-~/default}}'")
    return path


def _check_source_command(argv: tuple[str, ...]) -> tuple[str, ...]:
    if not argv:
        return argv
    program = argv[0]
    is_relative_path = "/" in program and not program.startswith(("/", "~"))
    if not program or is_relative_path:
        raise ValueError(f"{program!r} is no program; give a name on PATH or a whole path, and then each argument")
    return argv


def why_unusable(value: str, *, goes_in_header: bool) -> str | None:
    """Completes a sentence about the value, which it never quotes."""
    if not value.strip():
        return "is unset or empty; export it, or remove the secret from the policy"
    if len(value) > MAX_SECRET_CHARACTERS:
        return f"is longer than {MAX_SECRET_CHARACTERS:,} characters; check that it holds only the secret"
    # Python reads a variable's bytes that are not UTF-8 as surrogates.
    if re.search("[\0\ud800-\udfff]", value):
        return "is not UTF-8 text; store it in base64"
    if goes_in_header and not (value.isascii() and value.isprintable()):
        return "cannot go in an HTTP header; set it to one line of printable ASCII"
    return None


Destinations = tuple[Annotated[str, AfterValidator(_check_destination)], ...]
Entries = tuple[Annotated[str, AfterValidator(_check_entry)], ...]
ProxyAddress = Annotated[str, AfterValidator(_check_proxy_address)]


class Secret(Section):
    from_env: VariableName | None = Field(
        default=None, description="The host's environment variable that holds the value; if set, it beats other sources"
    )
    from_file: Annotated[Text, AfterValidator(_check_source_file)] | None = Field(
        default=None, description="The host's file that holds the value; it may start with '${VARIABLE:-~/default}'"
    )
    from_command: Annotated[tuple[Text, ...], AfterValidator(_check_source_command)] = Field(
        default=(), description="A program and its arguments, which run on the host and print the value"
    )
    json_field: Text | None = Field(
        default=None, description="The file or the output is JSON, with the value at this key, such as 'tokens.access'"
    )
    expiry_field: Text | None = Field(default=None, description="The key of that JSON at which the time of expiry is")
    lifetime: Duration | None = Field(default=None, description="The command runs again once its value is this old")
    unless_env: tuple[VariableName, ...] = Field(
        default=(), description="If one of these host variables is set, the file or the command is not used"
    )
    remedy: Text | None = Field(
        default=None, description="What a notice advises if the file or the command gives no value that works"
    )
    home_files: dict[HomePath, Text] = Field(
        default={}, description="Files to put in the home, such as a placeholder login, if the file or command is used"
    )
    hosts: Destinations = Field(
        default=(), description="Hosts whose requests get the secret; without any it is a variable"
    )
    header: str | None = Field(default=None, description="The header to add, such as 'Authorization: Bearer {value}'")
    basic_user: str | None = Field(default=None, description="Send Basic authentication with this user name instead")
    tools_only: bool = Field(default=False, description="Only custom tools that declare the secret get it")
    https: bool = Field(default=False, description="The proxy ends TLS for `hosts`, and commands see a placeholder")
    also_in: tuple[Annotated[str, AfterValidator(_check_place)], ...] = Field(
        default=(), description="Further places where the placeholder is filled in: 'query:NAME', 'header:NAME', 'path'"
    )
    optional: bool = Field(default=False, description="If there is no value at the start, do without the secret")
    url_from_env: VariableName | None = Field(
        default=None, description="A host variable whose URL, if it is set, is allowed and takes the place of `hosts`"
    )

    @property
    def has_source(self) -> bool:
        """Whether it comes from a file or a command, and so can change."""
        return bool(self.from_file or self.from_command)

    def __hash__(self) -> int:
        return hash((self.from_env, self.from_file, self.from_command, self.hosts))

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.from_file and self.from_command:
            raise ValueError("give only one of `from_file` and `from_command`")
        if self.has_source and not self.hosts:
            raise ValueError(
                "`from_file` and `from_command` need `hosts`, since a command's variable cannot be renewed; "
                "for a variable, export the value and use `from_env`"
            )
        # An empty `from_file` is how a policy switches off the file that it inherits.
        names_a_source = self.from_file is not None or bool(self.from_command)
        can_do_without = self.optional and names_a_source
        if not (self.from_env or self.has_source or can_do_without):
            raise ValueError("say where the value comes from, with `from_env`, `from_file` or `from_command`")
        for key in ("json_field", "unless_env", "remedy", "home_files"):
            if getattr(self, key) and not names_a_source:
                raise ValueError(f"`{key}` needs `from_file` or `from_command`")
        if self.expiry_field is not None and self.json_field is None:
            raise ValueError("`expiry_field` needs `json_field`")
        if self.lifetime is not None and not self.from_command:
            raise ValueError("`lifetime` needs `from_command`; a file is read for each request")
        if self.unless_env and not self.optional:
            raise ValueError("`unless_env` needs `optional = true`")
        return self

    @model_validator(mode="after")
    def _check_delivery(self) -> Self:
        ways_to_send = [way for way in (self.header, self.basic_user) if way is not None]
        ways_needed = 1 if self.hosts else 0
        if len(ways_to_send) != ways_needed:
            raise ValueError("give `hosts` together with exactly one of `header` and `basic_user`, or none of them")
        lacks_hosts = self.https and not self.hosts
        lacks_https = self.url_from_env is not None and not self.https
        if lacks_hosts or lacks_https:
            raise ValueError("`https` needs `hosts`, and `url_from_env` needs `https = true`")
        if self.also_in and not self.https:
            raise ValueError("`also_in` needs `https = true`, which gives commands the placeholder")
        if self.tools_only and self.hosts:
            raise ValueError("a `tools_only` secret is sent to no host; remove `hosts` or `tools_only`")
        if self.header is not None and not _HEADER_TEMPLATE.fullmatch(self.header):
            raise ValueError("write `header` as a name and a value, such as 'Authorization: Bearer {value}'")
        return self
