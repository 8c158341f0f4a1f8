"""The settings of a policy that concern the network: destinations, a proxy and secrets."""

import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from .destinations import parse_destination
from .sections import Section, VariableName

_PROXY_URL = re.compile(r"http://(?:[^/?#\[\]\s]*@)?(?P<authority>[^/?#@*\s]+)/?")
_PLACE_IN_REQUEST = re.compile(r"path|query:[\w.~-]+|header:[\w-]+", re.ASCII)
# Only printable ASCII may stand around the value, since a line break would start another header.
_HEADER_TEMPLATE = re.compile(r"[A-Za-z0-9_-]+:[ -~]*\{value\}[ -~]*")


def _check_destination(entry: str) -> str:
    parse_destination(entry)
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


Destinations = tuple[Annotated[str, AfterValidator(_check_destination)], ...]
ProxyAddress = Annotated[str, AfterValidator(_check_proxy_address)]


class Secret(Section):
    from_env: VariableName = Field(description="The host's environment variable that holds the value")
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
    optional: bool = Field(default=False, description="If `from_env` is unset or empty, do without the secret")
    url_from_env: VariableName | None = Field(
        default=None, description="A host variable whose URL, if it is set, is allowed and takes the place of `hosts`"
    )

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
